"""The memory that a step on one long row adds to a rank, with the row whole and with it split over several ranks."""

import argparse
import json
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import shapes
import step
from harness import CUDA, DEVICE, check_agreement, measured, report, run_ranks, save
from transformers import TrainerCallback


def run_rank(args: argparse.Namespace) -> None:
    """The first step has short rows, so that what lasts from step to step exists before the long row comes."""
    from datasets import Dataset
    from peft import LoraConfig

    from gkd_plus import GKDConfig, GKDTrainer
    from gkd_plus.core.distributed import leave_the_other_ranks

    stack, results = ExitStack(), []

    class SecondStep(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            stack.close()
            results.append(stack.enter_context(measured()))

    ranks = int(os.environ["WORLD_SIZE"])
    rows = [[3 + i % 251 for i in range(length)] for length in [8] * ranks + [args.tokens]]
    options = {"use_cpu": not CUDA, "bf16": CUDA, "report_to": "none", "save_strategy": "no", "num_train_epochs": 1}
    options |= {"lmbda": 0.0, "per_device_train_batch_size": 1, "max_length": 2 * args.tokens, "logging_steps": 1}
    options |= {"micro_batch_tokens": args.tokens, "train_sampling_strategy": "sequential"}
    options |= {"sequence_parallel_size": ranks} | json.loads(args.options)
    data = Dataset.from_list([{"input_ids": ids, "labels": [-100, *ids[1:]]} for ids in rows])
    trainer = GKDTrainer(
        *(str(args.folder / role) for role in ("student", "teacher")),
        GKDConfig(str(args.folder / "run"), learning_rate=0.0, **options),
        train_dataset=data,
        peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[SecondStep()],
    )
    trainer.train()
    report(results[0] | {"loss": trainer.state.log_history[1]["loss"]})
    leave_the_other_ranks()


def compare(args: argparse.Namespace, folder: Path) -> None:
    os.environ |= {"MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1"}  # Freed memory then leaves the process.
    for seed, role in enumerate(("student", "teacher")):
        shapes.write_model(args.shape, folder / role, seed, step.DTYPE, DEVICE)
    results = {}
    for checkpointing in (False, True):
        name, options = f"checkpointing {checkpointing}", json.dumps({"activation_checkpointing": checkpointing})
        command = [__file__, f"--folder={folder}", f"--tokens={args.tokens}", f"--options={options}"]
        whole, split = (max(run_ranks(ranks, command), key=lambda x: x["extra_mib"]) for ranks in (1, args.ranks))
        check_agreement({"whole": whole["loss"], "split": split["loss"]}, 5e-2 if CUDA else 1e-4)
        results[name] = {"whole": whole, "split": split, "share": split["extra_mib"] / whole["extra_mib"]}
    save("split_rows", results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--shape", default="small", help="of both models, out of shapes.py")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--options", help=argparse.SUPPRESS)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run_rank(given) if given.folder else compare(given, Path(scratch))
