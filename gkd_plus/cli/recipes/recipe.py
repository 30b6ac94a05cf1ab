"""A parsed recipe, and the data and trainer that it describes."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainingArguments
from trl import DatasetMixtureConfig

import gkd_plus

from ...config.plan import Plan
from ...config.teacher_entries import read_entries
from ...core.data_rules import CURRENT, rules_in
from ...core.distributed import main_first, note
from ...data.prepare import Rows
from ...data.sources import load_source
from ...evaluation.bounds import Bounds, check_bounds, read_bounds
from ...evaluation.checks import check_best_metric, check_own_metrics, sample_names
from ...metrics.functions import ACCEPTANCE, resolve_metrics
from ...models.loading.adapters import CONFIG as ADAPTER
from ...models.loading.compatibility import describe
from ...models.loading.hub import find_file
from ...models.loading.kinds import embedder_type, job_for
from ...report.stored import FORGETTING
from ...runs.integrity import checkpoint_to_resume
from ...runs.record import rules_of_checkpoint
from ...teachers.cache.format import MANIFEST, read_manifest
from ...wiring.planning import make_plan
from .arguments import (
    ModelConfig,
    SampleArguments,
    ScriptArguments,
    get_kbit_device_map,
    get_peft_config,
    get_quantization_config,
)
from .fine_tuning import as_fine_tuning
from .further_sets import is_given
from .parser import TrlParser, recipe_and_flags
from .rows import RecipeRows, first_rows, open_rows
from .splits import rules_of_run

# Each job's classes, by the start of their names, and its PEFT task.
JOBS = {
    "gkd": ("GKD", "CAUSAL_LM"),
    "distillation": ("Distillation", "CAUSAL_LM"),
    "sft": ("SFT", "CAUSAL_LM"),
    "seq2seq": ("Seq2SeqGKD", "SEQ_2_SEQ_LM"),
    "embedding": ("Embedding", "FEATURE_EXTRACTION"),
    "classifier": ("Classifier", "SEQ_CLS"),
}
# What the jobs for encoders may measure, with no `eval_metrics`.
_OF_ENCODERS = {
    "embedding": ["mrr@10", "recall@1", "recall@5", "agreement"],
    "classifier": ["accuracy", "macro_f1", "label_f1", "concordance", "tag_f1", "token_f1", "agreement"],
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
    rows: RecipeRows = field(init=False)  # Once the data are open.
    # From other stages:
    first_student: str | None = None
    answers: Path | None = None  # The training rows, with the teacher's answers.
    barred: frozenset[str] = frozenset()  # Prompts that must not be trained on.

    @property
    def base(self) -> str:
        """What the saved student is compared with."""
        return self.first_student or self.model.model_name_or_path

    @property
    def is_of_an_encoder(self) -> bool:
        return self.job in _OF_ENCODERS

    @property
    def metrics(self) -> list[str]:
        return getattr(self.samples or self.args, "eval_metrics", None) or []

    @property
    def group_by(self) -> str | None:
        return getattr(self.samples or self.args, "eval_group_by", None) or None

    @property
    def bounds(self) -> Bounds:
        return read_bounds(self.script.require)

    def datasets(self, scored_run: Path | None = None) -> tuple[Rows, Rows | None]:
        """The training set, and the one that training evaluates on. `scored_run` is a run that has trained."""
        script = self.script
        for_scores = {
            "eval_group_by": self.group_by,
            "require": self.bounds,
            "eval_datasets": script.eval_datasets,
            "forgetting_check": is_given(script.forgetting_check),
        }
        if self.is_of_an_encoder and for_scores["forgetting_check"]:
            raise ValueError("`forgetting_check` is for language models. Leave it out.")
        for name in (name for name, x in for_scores.items() if x and not (self.metrics or self.is_of_an_encoder)):
            raise ValueError(f"`{name}` has no effect without `eval_metrics`. Add those, or leave it out.")
        self._follow_stored_rules(scored_run)
        self.rows = open_rows(self, scored_run)
        if self.bounds:
            check_bounds(self.bounds, self._measured_names())
        if self.answers is not None and scored_run is None:
            self.rows.train = first_rows(
                main_first(lambda: load_source(str(self.answers), "train")), script.max_train_samples
            )
        return self.rows.train, self.rows.watched

    def _measured_names(self) -> list[str]:
        if self.is_of_an_encoder:
            titles = ["", *(f"{title}." for title in self.rows.further)] * (self.rows.verdict is not None)
            return [title + name for title in titles for name in _OF_ENCODERS[self.job]]
        metrics, columns = resolve_metrics(self.metrics), self.args.dataset_columns
        names = sample_names(metrics, self.rows.verdict, self.group_by, columns)
        for title, rows in self.rows.further.items():
            names += [f"{title}.{name}" for name in sample_names(metrics, rows, None, columns)]
        return names + [f"{FORGETTING}.{name}" for name in ("token_f1", "stop_rate") if self.rows.outside]

    def checkpoint(self) -> Path | None:
        """The one to resume from. `true` may be left in a recipe, so a first run starts afresh."""
        wanted = self.args.resume_from_checkpoint
        if str(wanted).lower() == "true":
            return checkpoint_to_resume(self.args.output_dir)
        return Path(wanted) if wanted and str(wanted).lower() != "false" else None

    def _follow_stored_rules(self, scored_run: Path | None) -> None:
        cache = getattr(self.args, "teacher_cache_dir", None)
        manifests = [*Path(cache).glob(MANIFEST), *Path(cache).glob(f"*/{MANIFEST}")] if cache else []
        stored = [rules_in(read_manifest(each.parent)) for each in manifests]
        if scored_run is not None:
            stored = [rules_of_run(scored_run) or CURRENT]
        elif (checkpoint := self.checkpoint()) and checkpoint.is_dir():
            stored.append(rules_of_checkpoint(checkpoint))
        self.args.follow_data_rules(min(stored, default=CURRENT))

    def plan(self, *data: Rows, quiet: bool = False) -> Plan:
        student, entries = self.model.model_name_or_path, read_entries(self.args)
        plan = make_plan(self.args, student, entries, seq2seq=self.job == "seq2seq", data=data, quiet=quiet)
        if self.samples is not None:
            plan.metrics = resolve_metrics(self.samples.eval_metrics)
        return plan

    def check_metrics(self, plan: Plan, held_out: Rows | None) -> None:
        check_own_metrics(plan, held_out)
        if ACCEPTANCE in self.metrics and not plan.has_teacher:
            raise ValueError(f"`{ACCEPTANCE}` needs the model that will check the drafts. Name it as the teacher.")
        generates = getattr(self.args, "predict_with_generate", False)
        check_best_metric(plan, held_out, PREDICTION_METRICS if generates else ())

    def trainer(self, train: Rows, held_out: Rows | None) -> Trainer:
        student, peft_config = self.model.model_name_or_path, get_peft_config(self.model)
        if student is None:
            raise ValueError("There is no student. Set `model_name_or_path`.")
        if peft_config is not None and Path(student, ADAPTER).is_file():
            note(
                "The student is an adapter, so it trains on with its own settings, and not with the recipe's `lora_*`."
            )
            peft_config = None
        kind = getattr(gkd_plus, f"{JOBS[self.job][0]}Trainer")
        if peft_config is not None and self.job == "classifier":
            raise ValueError("A classifier trains whole, since its student is small. Leave out `use_peft`.")
        adapter = {"peft_config": peft_config} if peft_config else {}
        return kind(student, args=self.args, train_dataset=train, eval_dataset=held_out, **adapter)


def job_of_models(student: str, teacher: object, kwargs: dict[str, Any] | None = None) -> str:
    is_embedder, config = embedder_type(student, kwargs) == "SentenceTransformer", describe(student, kwargs).config
    has_config = isinstance(teacher, str) and find_file(teacher, "config.json", kwargs)
    return job_for(config, is_embedder, describe(str(teacher), kwargs).config if has_config else None)


def parser_of(job: str) -> TrlParser:
    config = getattr(gkd_plus, f"{JOBS[job][0]}Config")
    groups = (ScriptArguments, config, ModelConfig, DatasetMixtureConfig, *([SampleArguments] if job == "sft" else []))
    parser = TrlParser(groups, prog=f"gkd-plus {job}")
    parser.set_defaults(lora_task_type=JOBS[job][1])
    if not torch.accelerator.is_available():  # Many CPUs are slow in bf16, but a launcher's config may ask for it.
        parser.set_defaults(use_cpu=True, bf16=os.environ.get("ACCELERATE_MIXED_PRECISION") == "bf16")
    return parser


def parse_recipe(job: str, argv: list[str] | None) -> Recipe:
    options, flags = recipe_and_flags(argv)
    return recipe_of(job, for_job(job, options), flags)


def for_job(job: str, options: dict[str, Any]) -> dict[str, Any]:
    """`sft` takes a recipe for distilling too, as the baseline to compare that with."""
    if job != "sft" or "lmbda" not in options:
        return options
    kept = as_fine_tuning(options)
    left_out = ", ".join(f"`{name}`" for name in options if name not in kept)
    note(f"This recipe is for distilling, so `sft` only fine-tunes on the rows' answers, without {left_out}.")
    return kept


def recipe_of(job: str, options: dict[str, Any], flags: list[str] | None = None) -> Recipe:
    recipe = Recipe(job, *parser_of(job).parse_recipe_and_flags(options, flags or []))
    model = recipe.model
    kwargs = {"revision": model.model_revision, "dtype": model.dtype, "attn_implementation": model.attn_implementation}
    if (quantization := get_quantization_config(model)) is not None:
        kwargs |= {"quantization_config": quantization, "device_map": get_kbit_device_map()}
    given = {key: value for key, value in kwargs.items() if value is not None}
    recipe.args.model_init_kwargs = given | (recipe.args.model_init_kwargs or {})
    return recipe
