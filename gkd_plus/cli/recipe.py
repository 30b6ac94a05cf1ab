"""A parsed recipe, and the data and trainer that it describes."""

from dataclasses import dataclass

import torch
from peft import PeftConfig
from transformers import Trainer, TrainingArguments, set_seed
from trl import DatasetMixtureConfig

import gkd_plus

from ..data.mixture import load_mixture
from ..data.prepare import Rows
from ..data.sources import has_splits, load_source
from ..distributed import main_first
from ..evaluation.metrics import resolve_metrics
from ..setup.metric_checks import check_best_metric, check_own_metrics
from ..setup.plan import Plan
from ..setup.planning import make_plan
from .arguments import (
    ModelConfig,
    SampleArguments,
    ScriptArguments,
    get_kbit_device_map,
    get_peft_config,
    get_quantization_config,
)
from .parser import TrlParser

# Each job's classes, by the start of their names, and its PEFT task.
JOBS = {
    "gkd": ("GKD", "CAUSAL_LM"),
    "distillation": ("Distillation", "CAUSAL_LM"),
    "sft": ("SFT", "CAUSAL_LM"),
    "seq2seq": ("Seq2SeqGKD", "SEQ_2_SEQ_LM"),
    "embedding": ("Embedding", "FEATURE_EXTRACTION"),
}
PREDICTION_METRICS = ("rouge1", "rouge2", "rougeL", "exact_match")  # With `predict_with_generate`.


@dataclass
class Recipe:
    job: str
    script: ScriptArguments
    args: TrainingArguments  # The job's own config.
    model: ModelConfig
    mixture: DatasetMixtureConfig
    samples: SampleArguments | None = None

    @property
    def metrics(self) -> list[str]:
        return getattr(self.samples or self.args, "eval_metrics", None) or []

    def datasets(self) -> tuple[Rows, Rows | None]:
        """The training set, and the evaluation set or None."""
        script = self.script
        if bool(script.dataset_name) == bool(self.mixture.datasets):
            raise ValueError("Set either `dataset_name`, to a file or a data set, or a `datasets` mixture.")
        train, held_out = main_first(self._open)
        if train is None:
            raise ValueError(f"The data set has no split {script.dataset_train_split!r}. Set `dataset_train_split`.")
        if held_out is None and (
            script.eval_dataset_name or self.args.eval_strategy != "no" or self.args.eval_on_start or self.metrics
        ):
            raise ValueError(
                f"Evaluation needs data, and there is no split {script.dataset_test_split!r}. Set `eval_dataset_name`, "
                "`test_split_size` or `dataset_test_split`, or turn evaluation off."
            )
        return _first(train, script.max_train_samples), _first(held_out, script.max_eval_samples)

    def _open(self) -> tuple[Rows, Rows | None]:
        script, streaming = self.script, self.script.dataset_streaming or self.mixture.streaming
        if script.dataset_name:
            train = load_source(script.dataset_name, script.dataset_train_split, script.dataset_config, streaming)
            held_out = None
            if has_splits(script.dataset_name) and not script.eval_dataset_name:
                held_out = load_source(script.dataset_name, script.dataset_test_split, script.dataset_config, streaming)
        else:
            train, held_out = load_mixture(self.mixture.datasets, streaming), None
        if self.mixture.test_split_size and train is not None:
            if streaming:
                raise ValueError("`test_split_size` cannot split a stream. Use `eval_dataset_name`.")
            set_seed(self.args.seed)
            # A mixture's split comes from numpy's own generator, as in TRL.
            seed = self.args.seed if script.dataset_name else None
            train, held_out = train.train_test_split(self.mixture.test_split_size, seed=seed).values()
        if script.eval_dataset_name:
            held_out = load_source(script.eval_dataset_name, script.dataset_test_split)
        return train, held_out

    def peft_config_if_quantized(self) -> PeftConfig | None:
        """For commands that do not train. Trainer refuses a quantized model that has no adapter."""
        return get_peft_config(self.model) if self.model.load_in_4bit or self.model.load_in_8bit else None

    def plan(self, *data: Rows, quiet: bool = False, needs_teacher: bool = True) -> Plan:
        options = {
            "seq2seq": self.job == "seq2seq",
            "quiet": quiet,
            "needs_teacher": needs_teacher and self.job != "sft",
        }
        plan = make_plan(self.args, self.model.model_name_or_path, data=data, **options)
        if self.samples is not None:
            plan.metrics = resolve_metrics(self.samples.eval_metrics)
        return plan

    def check_metrics(self, plan: Plan, held_out: Rows | None) -> None:
        check_own_metrics(plan, held_out)
        generates = getattr(self.args, "predict_with_generate", False)
        check_best_metric(plan, held_out, PREDICTION_METRICS if generates else ())

    def trainer(self, train: Rows, held_out: Rows | None, kind: type | None = None, **overrides: object) -> Trainer:
        options = {"model": self.model.model_name_or_path, "peft_config": get_peft_config(self.model)} | overrides
        if options["model"] is None:
            raise ValueError("There is no student. Set `model_name_or_path`.")
        kind = kind or getattr(gkd_plus, f"{JOBS[self.job][0]}Trainer")
        return kind(args=self.args, train_dataset=train, eval_dataset=held_out, **options)


def _first(dataset: Rows | None, count: int | None) -> Rows | None:
    if dataset is None or count is None:
        return dataset
    return dataset.take(min(count, len(dataset)) if hasattr(dataset, "__len__") else count)


def parse_recipe(job: str, argv: list[str] | None) -> Recipe:
    config = getattr(gkd_plus, f"{JOBS[job][0]}Config")
    groups = (ScriptArguments, config, ModelConfig, DatasetMixtureConfig, *([SampleArguments] if job == "sft" else []))
    parser = TrlParser(groups, prog=f"gkd-plus {job}")
    parser.set_defaults(lora_task_type=JOBS[job][1])
    if not torch.accelerator.is_available():  # Otherwise TRL's default of bf16 is an error.
        parser.set_defaults(use_cpu=True, bf16=False)
    recipe = Recipe(job, *parser.parse_args_and_config(argv))
    model = recipe.model
    kwargs = {"revision": model.model_revision, "dtype": model.dtype, "attn_implementation": model.attn_implementation}
    if (quantization := get_quantization_config(model)) is not None:
        kwargs |= {"quantization_config": quantization, "device_map": get_kbit_device_map()}
    given = {key: value for key, value in kwargs.items() if value is not None}
    recipe.args.model_init_kwargs = given | (recipe.args.model_init_kwargs or {})
    return recipe
