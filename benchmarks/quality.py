"""Short runs of each kind of teacher and rollout on SmolLM2: the task score against the wall time.

One call trains one method with one seed, and keeps the result. With no method it prints the table of those kept.
Choose settings with `--set` on the validation split. The test split takes only the settings in `METHODS`.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import trl
import yaml
from harness import CUDA, RESULTS, hardware
from peft import LoraConfig
from tasks import TASKS, Rows, Task
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, TrainerCallback

import gkd_plus
from gkd_plus.generation.sampling import sample
from gkd_plus.generation.settings import Sampling
from gkd_plus.metrics.text import COMPARISONS
from gkd_plus.models.replica import replica
from gkd_plus.report.scores import score_of

STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
UNTRAINED = {"base": STUDENT, "teacher": TEACHER, "prompted-base": STUDENT, "prompted-teacher": TEACHER}
# `prompted` gives the teacher the task's system prompt, and `served` takes it from `--server_url`.
PROMPTED = {"lmbda": 1.0, "max_steps": 10, "prompted": True}
# The same options for TRL's DistillationTrainer and for ours. Every other method runs in our GKDTrainer.
ON_POLICY = {"beta": 0.5, "temperature": 0.5}
DISTILLATION = {"on-policy": gkd_plus, "rewarded": gkd_plus, "reused": gkd_plus, "trl-on-policy": trl}
METHODS: dict[str, dict[str, Any]] = {
    "sequence-kd": {"lmbda": 0.0, "seq_kd": True, "distill_weight": 0.0, "ce_weight": 1.0, "temperature": 0.5},
    "supervised-kd": {"lmbda": 0.0, "beta": 0.0},
    "on-policy": ON_POLICY,
    "trl-on-policy": ON_POLICY,
    "mixed": {"lmbda": 0.5, "seq_kd": True, "temperature": 0.5},
    "mixed-answers": {"lmbda": 0.5, "temperature": 0.5},
    "reused": ON_POLICY | {"num_iterations": 2},
    "rewarded": ON_POLICY | {"reward_funcs": ["answer_match"], "num_generations": 4},
    "prompted": PROMPTED,
    "exact-server": PROMPTED | {"served": True},
    "top-k-server": PROMPTED | {"served": True, "loss_top_k": 20},
    "baked-prompt": PROMPTED | {"teacher_model_kind": "base"},
    "sampled-token": PROMPTED | {"distillation_mode": "sampled_token", "beta": 1.0, "temperature": 1.0},
}
DTYPE = "bfloat16" if CUDA else "float32"
# What every scored run gives its trainer.
OPTIONS = {"use_cpu": not CUDA, "bf16": CUDA, "report_to": "none", "save_strategy": "no"}
OPTIONS |= {"activation_checkpointing": False, "disable_tqdm": True}
FOLDER = RESULTS / "quality"
KEPT_LOGS = ("teacher_", "time/", "completion_", "aligned_", "policy_", "reward", "share/", "tools/")


def lora() -> LoraConfig:
    return LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")


def loaded(name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=DTYPE).to("cuda" if CUDA else "cpu")


def greedy(model: Any, tokenizer: Any, task: Task, rows: Rows, prompted: bool = False) -> list[list[int]]:
    system = [{"role": "system", "content": task.system_prompt}] * prompted
    turns = [[*system, {"role": "user", "content": row["question"]}] for row in rows]
    prompts = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    config = GenerationConfig(max_new_tokens=task.new_tokens, eos_token_id=tokenizer.eos_token_id)
    return sample(replica(model), prompts, Sampling(config, model.device, batch_size=50), 0)


def scores(model: Any, tokenizer: Any, task: Task, rows: Rows, prompted: bool = False) -> dict[str, Any]:
    """Of greedy samples. Every method is judged by this same code."""
    drawn = greedy(model, tokenizer, task, rows, prompted)
    texts = tokenizer.batch_decode(drawn, skip_special_tokens=True)
    values = [COMPARISONS[task.metric](text, row["answer"]) for text, row in zip(texts, rows, strict=True)]
    found = summary(values, statistics.fmean(ids[-1] == tokenizer.eos_token_id for ids in drawn))
    print(f"{task.metric}: {found}. The first samples: {texts[:4]}", flush=True)
    return found


def summary(values: list[float], stop_rate: float) -> dict[str, Any]:
    score = score_of(values)
    return {
        "score": round(score.mean, 4),
        "interval": [round(score.low, 4), round(score.high, 4)],
        "stop_rate": stop_rate,
    }


class Curve(TrainerCallback):
    """Scores the student a few times. The clock runs from the first step, and stops while it does so."""

    def __init__(self, task: Task, rows: Rows, tokenizer: Any, points: int) -> None:
        self.task, self.rows, self.tokenizer, self.points = task, rows, tokenizer, points
        self.curve: list[dict[str, Any]] = []
        self.seconds = self.since = 0.0

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.since = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        if state.global_step * self.points // state.max_steps > len(self.curve):
            if CUDA:
                torch.cuda.synchronize()
            self.seconds += time.perf_counter() - self.since
            point = {"step": state.global_step, "seconds": round(self.seconds, 1)}
            self.curve.append(point | scores(model, self.tokenizer, self.task, self.rows))
            self.since = time.perf_counter()


def trained(run: argparse.Namespace, task: Task, settings: dict[str, Any], curve: Curve, folder: str) -> dict:
    """Returns the run's own logs, as means over all steps."""
    from datasets import Dataset

    options = OPTIONS | {"seed": run.seed}
    options |= {"model_init_kwargs": {"dtype": DTYPE}, "teacher_model_init_kwargs": {"dtype": DTYPE}}
    options |= {"per_device_train_batch_size": task.rows_a_step, "max_steps": task.steps, "learning_rate": 1e-3}
    rows: list[Any] = task.splits["train"]
    if library := DISTILLATION.get(run.method):
        kind, config = library.DistillationTrainer, library.DistillationConfig
        options["max_completion_length"] = task.new_tokens
        if library is trl:
            rows = [{"prompt": [{"role": "user", "content": row["question"]}]} for row in rows]
    else:
        kind, config = gkd_plus.GKDTrainer, gkd_plus.GKDConfig
        options["max_new_tokens"] = task.new_tokens
    parts = {"train_dataset": Dataset.from_list(rows), "processing_class": curve.tokenizer, "callbacks": [curve]}
    options |= METHODS[run.method] | settings
    if 0 < options.get("lmbda", 0) < 1:  # A source is drawn for each micro-batch, and a short run needs many draws.
        options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": task.rows_a_step // 2}
    options |= {"logging_strategy": "steps", "logging_steps": options["max_steps"]}
    if options.pop("prompted", False):
        options["teacher_system_prompt"] = task.system_prompt
    if options.pop("served", False):
        if run.server_url is None:
            raise SystemExit(f"Serve {TEACHER} in {DTYPE} as docs/guides/teachers.md shows, and give --server_url.")
        options |= {"teacher_model_server_url": run.server_url, "max_length": 256}
    teacher: str | None = TEACHER
    if "teacher_model_kind" in options:
        teacher = options["teacher_model_init_kwargs"] = None
    trainer = kind(model=STUDENT, teacher_model=teacher, args=config(folder, **options), peft_config=lora(), **parts)
    trainer.train()
    return trainer.state.log_history[0]


def add_tuning_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--split", choices=("validation", "test"), default="validation")
    parser.add_argument("--set", nargs="+", default=[], metavar="OPTION=VALUE", help="options to try instead")


def settings_of(assignments: list[str]) -> dict[str, Any]:
    return {key: yaml.safe_load(value) for key, _, value in (each.partition("=") for each in assignments)}


def new_key(task: str, method: str, settings: dict[str, Any], split: str, seed: int) -> dict[str, Any] | None:
    """What names a result. None if there is such a result already."""
    if settings and split == "test":
        raise SystemExit("Settings are chosen on the validation split. Put the chosen ones into METHODS.")
    name = " ".join([method, *(f"{key}={value}" for key, value in sorted(settings.items()))])
    key = {"method": name, "split": split, "seed": None if method in UNTRAINED else seed}
    if any(key.items() <= result.items() for result in kept(task)):
        print(f"{name} has been run already. To run it again, remove it from {FOLDER / task}.json.")
        return None
    return key


def keep(task: str, key: dict[str, Any], settings: dict[str, Any], curve: list[dict], logs: dict[str, Any]) -> None:
    own = {name: round(x, 4) for name, x in logs.items() if name.startswith(KEPT_LOGS)}
    result = key | {"settings": settings, "hardware": hardware(), "curve": curve, "logs": own}
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / f"{task}.json").write_text("[\n" + ",\n".join(map(json.dumps, [*kept(task), result])) + "\n]\n")


def run(args: argparse.Namespace) -> None:
    settings = settings_of(args.set)
    if (key := new_key(args.task, args.method, settings, args.split, args.seed)) is None:
        return
    task, tokenizer = TASKS[args.task](args.data), AutoTokenizer.from_pretrained(STUDENT)
    curve = Curve(task, task.splits[args.split], tokenizer, args.points)
    logs = {}
    if args.method in UNTRAINED:
        model = loaded(UNTRAINED[args.method])
        found = scores(model, tokenizer, task, curve.rows, prompted=args.method.startswith("prompted"))
        curve.curve.append({"step": 0, "seconds": 0.0} | found)
    else:
        with tempfile.TemporaryDirectory() as folder:
            logs = trained(args, task, settings, curve, folder)
    keep(args.task, key, METHODS.get(args.method, {}) | settings, curve.curve, logs)


def kept(task: str) -> list[dict[str, Any]]:
    path = FOLDER / f"{task}.json"
    return json.loads(path.read_text()) if path.exists() else []


def table(task: str, split: str) -> str:
    """Medians over seeds, with the interval of a single one or the range of several."""
    curves = defaultdict(list)
    for result in kept(task):
        if result["split"] == split:
            curves[result["method"]].append(result["curve"])
    ends = [curves[name][0][0]["score"] for name in ("base", "teacher") if name in curves]
    goal = ends[0] + 0.8 * (ends[1] - ends[0]) if len(ends) == 2 else float("inf")
    lines = [
        "| Method | Seeds | Score | Stop rate | Seconds | Seconds to 80% of the gap |",
        "|---|---|---|---|---|---|",
    ]
    for method, runs in curves.items():
        score, stops, seconds = (
            statistics.median(run[-1][key] for run in runs) for key in ("score", "stop_rate", "seconds")
        )
        spread = runs[0][-1]["interval"] if len(runs) == 1 else [run[-1]["score"] for run in runs]
        interval = f" ({min(spread):.2f} to {max(spread):.2f})"
        reached = statistics.median(
            next((p["seconds"] for p in run if p["score"] >= goal), float("inf")) for run in runs
        )
        times = ["", ""] if method in UNTRAINED else [f"{seconds:.0f}", f"{reached:.0f}".replace("inf", "not reached")]
        seeds = "" if method in UNTRAINED else len(runs)
        lines.append(f"| {method} | {seeds} | {score:.2f}{interval} | {stops:.2f} | {' | '.join(times)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("method", nargs="?", choices=[*UNTRAINED, *METHODS])
    add_tuning_flags(parser)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--points", type=int, default=3, help="how many times the student is scored")
    parser.add_argument("--data", type=Path, help="the folder of a task's public data")
    parser.add_argument("--server_url", help="for the methods whose teacher is on a server")
    options = parser.parse_args()
    if options.method:
        run(options)
    print(table(options.task, options.split))
