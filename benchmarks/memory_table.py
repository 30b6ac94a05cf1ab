"""Prints the computed memory table of docs/distributed.md: the shapes of Qwen2.5-72B and -7B, with LoRA."""

import torch
from peft import LoraConfig
from transformers import Qwen2Config

from gkd_plus.cli.memory import estimate, measure

FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")

if __name__ == "__main__":
    student, teacher = (
        measure(
            Qwen2Config(vocab_size=152064, **dict(zip(FIELDS, shape, strict=True))), {"dtype": torch.bfloat16}, lora
        )
        for shape, lora in (
            ((3584, 18944, 28, 28, 4), LoraConfig(r=32, target_modules="all-linear")),
            ((8192, 29568, 80, 64, 8), None),
        )
    )
    tables = [estimate(student, teacher, ranks, 4 * 2048, 16 * 2048, checkpointing=True) for ranks in (8, 32)]
    print("| Layout | 8 GPUs: student + teacher + working | 32 GPUs |\n|---|---|---|")
    for layout in tables[0]:
        cells = ("{student:.0f} + {teacher:.0f} + {working:.0f} = **{total:.0f}**".format(**t[layout]) for t in tables)
        print(f"| {layout} | {' | '.join(cells)} |")
