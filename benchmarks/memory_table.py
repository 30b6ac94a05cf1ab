"""Prints the computed memory table of docs/background/speed.md: the shapes of Qwen2.5-72B and -7B, with LoRA."""

import shapes
import torch
from peft import LoraConfig

from gkd_plus.cli.machine import Machine
from gkd_plus.cli.memory import Work, estimate, measure

if __name__ == "__main__":
    lora = LoraConfig(r=32, target_modules="all-linear")
    student = measure(shapes.config("qwen2.5-7b"), {"dtype": torch.bfloat16}, lora)
    teacher = measure(shapes.config("qwen2.5-72b"), {"dtype": torch.bfloat16})
    kept = Machine("cuda", 8, 80, True).most_kept
    tables = [estimate(student, teacher, ranks, Work(4 * 2048, 16 * 2048, 16 * 2048, kept)) for ranks in (8, 32)]
    print("| Layout | 8 GPUs: student + teacher + working | 32 GPUs |\n|---|---|---|")
    for layout in tables[0]:
        cells = ("{student:.0f} + {teacher:.0f} + {working:.0f} = **{total:.0f}**".format(**t[layout]) for t in tables)
        print(f"| {layout} | {' | '.join(cells)} |")
