"""An off-policy LoRA step of an expert, a windowed and a hybrid pair, beside TRL's quickest size of micro-batch.

The models are random. With a file such as GSM8K they get SmolLM2's tokenizer, and without one the rows are made up.
"""

import argparse
import gc
import json
import tempfile
from pathlib import Path
from typing import Any

import shapes
import step
import torch
from harness import CUDA, DEVICE, check_agreement, save
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

ROWS, LAYERS = 16, 24 if CUDA else 16
WIDTHS = {"student": 1024 if CUDA else 512, "teacher": 2048 if CUDA else 1024}
FAMILIES = ("qwen3_moe", "gemma3_text", "qwen3_5_text")


def config(kind: str, width: int) -> Any:
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": LAYERS, "head_dim": 64}
    sizes |= {"num_attention_heads": width // 64, "num_key_value_heads": width // 256, "tie_word_embeddings": True}
    sizes |= {"vocab_size": 152064 if CUDA else 49152, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    own = {
        "qwen3_moe": {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": width // 2},
        "gemma3_text": {"sliding_window": 128, "query_pre_attn_scalar": 64},
        "qwen3_5_text": {"linear_num_key_heads": width // 128, "linear_num_value_heads": width // 128},
    }
    return AutoConfig.for_model(kind, **sizes | own[kind])


def write_pair(kind: str, folder: Path, data: Path | None) -> None:
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct") if data else shapes.tokenizer()
    for seed, (role, width) in enumerate(WIDTHS.items()):
        torch.manual_seed(seed)
        with torch.device(DEVICE):
            AutoModelForCausalLM.from_config(config(kind, width), dtype=step.DTYPE).save_pretrained(folder / role)
        tokenizer.save_pretrained(folder / role)


def a_step(case: str, folder: Path, data: Path | None, batch: int, **options: object) -> dict[str, Any]:
    gc.collect()
    settings = {"batch": batch, "accumulation": ROWS // batch, "steps": 5 if CUDA else 2, "new_tokens": 128}
    settings |= {"student": str(folder / "student"), "teacher": str(folder / "teacher"), "opening": 0}
    return step.run_case(argparse.Namespace(case=case, data=data, options=json.dumps(options), **settings), str(folder))


def compare(kind: str, data: Path | None) -> dict[str, dict[str, Any]]:
    with tempfile.TemporaryDirectory() as scratch:
        write_pair(kind, folder := Path(scratch), data)
        results = {"gkd_plus": a_step("gkd_plus_off", folder, data, ROWS, micro_batch_tokens="auto")}
        for batch in (16,) if CUDA else (1, 4):
            results[f"TRL in micro-batches of {batch}"] = a_step("trl_gkd_off", folder, data, batch)
    check_agreement({name: each["loss"] for name, each in results.items()}, 5e-2 if CUDA else 1e-4)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="JSONL with `question` and `answer`")
    parser.add_argument("--families", nargs="+", default=FAMILIES, choices=FAMILIES)
    args = parser.parse_args()
    found = {kind: compare(kind, args.data) for kind in args.families}
    save("families_gpu" if CUDA else "families", found)
    for kind, results in found.items():
        ours, *trls = (each["seconds"] for each in results.values())
        print(f"{kind}: {ours:.3f} s against {min(trls):.3f} s, {min(trls) / ours:.2f} times as fast")
