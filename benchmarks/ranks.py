"""Peak resident teacher parameters and peak memory of one rank under ZeRO-3, beside TRL, with `seq_kd` generating."""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

import shapes
import torch
from harness import CUDA, check_agreement, measured, report, run_ranks, save


def held(parameter: Any) -> int:
    """Elements in this rank's memory: its shard, and the whole parameter while that is gathered."""
    if hasattr(parameter, "ds_tensor"):
        is_view = parameter.data_ptr() == parameter.ds_tensor.data_ptr()  # On one rank, gathering copies nothing.
        return parameter.ds_tensor.numel() + parameter.numel() * (not is_view)
    return parameter.to_local().numel() if hasattr(parameter, "to_local") else parameter.numel()


def run_rank(args: argparse.Namespace) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoTokenizer

    if args.case == "trl":
        from trl.experimental.gkd import GKDConfig, GKDTrainer
    else:
        from gkd_plus import GKDConfig, GKDTrainer

    # No prefetching or reuse, which is DeepSpeed's most frugal setting.
    zero = {f"stage3_{name}": 0 for name in ("max_live_parameters", "max_reuse_distance", "prefetch_bucket_size")}
    deepspeed = {"zero_optimization": {"stage": 3, "reduce_bucket_size": 10**7, **zero}}
    deepspeed |= dict.fromkeys(
        ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
    )
    options = {"use_cpu": not CUDA, "bf16": False, "report_to": "none", "save_strategy": "no", "max_steps": 1}
    options |= {
        "lmbda": 0.0,
        "seq_kd": True,
        "max_new_tokens": 2,
        "temperature": 1e-4,
        "per_device_train_batch_size": 1,
    }
    turns = [{"role": "user", "content": "Name a colour."}, {"role": "assistant", "content": "Blue."}]
    with tempfile.TemporaryDirectory() as folder, measured() as result:
        trainer = GKDTrainer(
            args.student,
            args.teacher,
            GKDConfig(folder, deepspeed=deepspeed, teacher_model_init_kwargs={"dtype": "float32"}, **options),
            train_dataset=Dataset.from_list([{"messages": turns}] * 8),
            processing_class=AutoTokenizer.from_pretrained(args.student),
            peft_config=LoraConfig(task_type="CAUSAL_LM"),
        )
        teacher, peaks = getattr(trainer.teacher_model, "module", trainer.teacher_model), []
        total = sum(getattr(p, "ds_numel", p.numel()) for p in teacher.parameters())
        resting = {name: held(p) for name, p in teacher.named_parameters()}

        def watch(*_: Any) -> None:
            # FSDP swaps a shard for the gathered parameter, and keeps the shard too.
            now = {name: held(p) for name, p in teacher.named_parameters()}
            swapped = [name for name in now if args.case != "trl" and now[name] != resting[name]]
            peaks.append(sum(now.values()) + sum(resting[name] for name in swapped))

        for layer in teacher.model.layers:
            layer.mlp.down_proj.register_forward_hook(watch, prepend=True)
        loss = trainer.train().training_loss
    head = teacher.config.vocab_size * teacher.config.hidden_size
    layer_size = (total - head * (1 if teacher.config.tie_word_embeddings else 2)) / len(teacher.model.layers)
    target = min(1, 1 / int(os.environ["WORLD_SIZE"]) + (head + 2 * layer_size) / total)
    report({"teacher_share": max(peaks) / total, "target": target, "peak_mib": result["peak_mib"], "loss": loss})
    torch.distributed.destroy_process_group()


def compare(args: argparse.Namespace, folder: Path) -> None:
    models, results = [args.student, args.teacher], {}
    if args.random:
        models = [shapes.write_model(name, folder / str(i), i, "float32", "cpu") for i, name in enumerate(args.random)]
    for ranks in args.ranks:
        for case in ("trl", "gkd_plus"):
            found = run_ranks(ranks, [__file__, f"--case={case}", f"--student={models[0]}", f"--teacher={models[1]}"])
            results[f"{case} x{ranks}"] = {key: max(rank[key] for rank in found) for key in found[0]}
            print(case, ranks, results[f"{case} x{ranks}"], flush=True)
    # TRL's loss on N ranks is 1/N of the true one, so only its single-rank loss can agree.
    check_agreement({k: r["loss"] for k, r in results.items() if "gkd_plus" in k or k == "trl x1"}, 1e-3)
    save("ranks_random" if args.random else "ranks", results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--random", nargs=2, choices=shapes.SHAPES, help="random models of these two shapes instead")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--case", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.case:
        run_rank(options)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            compare(options, Path(scratch))
