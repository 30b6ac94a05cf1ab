"""A parsed recipe, and the data and trainer that it describes."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from transformers import Trainer, TrainingArguments
from trl import DatasetMixtureConfig

import gkd_plus

from ...config.plan import Plan
from ...config.teacher_entries import read_entries
from ...core.data_rules import CURRENT, rules_in
from ...core.distributed import main_first, note
from ...data.held_out import Key, prompt_key
from ...data.mixture import load_mixture
from ...data.pairs import question_key
from ...data.prepare import Rows
from ...data.sources import has_splits, load_source
from ...evaluation.bounds import Bounds, check_bounds, read_bounds
from ...evaluation.checks import check_best_metric, check_own_metrics, sample_names
from ...metrics.functions import resolve_metrics
from ...models.loading.adapters import CONFIG as ADAPTER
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
from .parser import TrlParser
from .splits import (
    Splits,
    choosing_prompts,
    halves,
    note_uneven_groups,
    recorded_choosing,
    recorded_split,
    rules_of_run,
    split_at_random,
    split_by_hash,
    without_held_out_prompts,
    without_trained_prompts,
)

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
    held_out_keys: frozenset[str] = frozenset()  # Once the data are open, as are the next two.
    choosing_keys: frozenset[str] = frozenset()  # Of the held-out prompts that choose the best checkpoint.
    verdict_rows: Rows | None = None  # The held-out rows that do not.

    @property
    def metrics(self) -> list[str]:
        return getattr(self.samples or self.args, "eval_metrics", None) or []

    @property
    def group_by(self) -> str | None:
        return getattr(self.samples or self.args, "eval_group_by", None) or None

    @property
    def bounds(self) -> Bounds:
        return read_bounds(self.script.require)

    @property
    def _key(self) -> Key:
        columns, text_field = self.args.dataset_columns, getattr(self.args, "dataset_text_field", "text")
        if self.job == "embedding":
            return partial(question_key, columns=columns)
        return partial(prompt_key, columns=columns, text_field=text_field)

    def datasets(self, scored_run: Path | None = None) -> tuple[Rows, Rows | None]:
        """The training set, and the evaluation set or None. `scored_run` is the folder of a run that has trained."""
        script = self.script
        if bool(script.dataset_name) == bool(self.mixture.datasets):
            raise ValueError("Set either `dataset_name`, to a file or a data set, or a `datasets` mixture.")
        if (self.group_by or self.bounds) and not self.metrics:
            raise ValueError("`eval_group_by` and `require` have no effect without `eval_metrics`. Add those.")
        self._follow_stored_rules(scored_run)
        if self.mixture.test_split_size and script.eval_dataset_name and not self.args.has_first_rules:
            raise ValueError("`test_split_size` and `eval_dataset_name` both name the evaluation rows. Keep one.")
        splits = main_first(lambda: self._split(*self._open(), scored_run))
        if splits.held_out is None and (
            script.eval_dataset_name or self.args.eval_strategy != "no" or self.args.eval_on_start or self.metrics
        ):
            raise ValueError(
                f"Evaluation needs data, and there is no split {script.dataset_test_split!r}. Set `eval_dataset_name`, "
                "`test_split_size` or `dataset_test_split`, or turn evaluation off."
            )
        self.held_out_keys = splits.keys
        train, held_out = _first(splits.train, script.max_train_samples), _first(splits.held_out, script.max_eval_samples)
        return train, None if held_out is None else main_first(lambda: self._divided(train, held_out, scored_run))

    def _divided(self, train: Rows, held_out: Rows, scored_run: Path | None) -> Rows:
        """Sets the rows of the verdict apart, and returns those that this command evaluates on first."""
        if scored_run is not None:
            self.choosing_keys = recorded_choosing(scored_run)
        elif checkpoint := self.checkpoint():  # Its best score so far is of the rows that it began with.
            self.choosing_keys = recorded_choosing(checkpoint.parent)
        elif self.args.load_best_model_at_end and self.job != "embedding":
            self.choosing_keys = choosing_prompts(held_out, self._key, self.group_by)
        choosing, self.verdict_rows = halves(held_out, self._key, self.choosing_keys) if self.choosing_keys else [held_out] * 2
        if self.group_by:
            note_uneven_groups(train, self.verdict_rows, self.group_by)
        if bounds := self.bounds:
            metrics = resolve_metrics(self.metrics)
            check_bounds(bounds, sample_names(metrics, self.verdict_rows, self.group_by, self.args.dataset_columns))
        return choosing if scored_run is None else self.verdict_rows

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

    def _open(self) -> tuple[Rows, Rows | None]:
        script, streaming = self.script, self.script.dataset_streaming or self.mixture.streaming
        if streaming and self.mixture.test_split_size:
            raise ValueError("`test_split_size` cannot split a stream. Use `eval_dataset_name`.")
        held_out = (
            load_source(script.eval_dataset_name, script.dataset_test_split) if script.eval_dataset_name else None
        )
        if not script.dataset_name:
            return load_mixture(self.mixture.datasets, streaming), held_out
        train = load_source(script.dataset_name, script.dataset_train_split, script.dataset_config, streaming)
        if train is None:
            raise ValueError(f"The data set has no split {script.dataset_train_split!r}. Set `dataset_train_split`.")
        if has_splits(script.dataset_name) and not (script.eval_dataset_name or self.mixture.test_split_size):
            held_out = load_source(script.dataset_name, script.dataset_test_split, script.dataset_config, streaming)
        return train, held_out

    def _split(self, train: Rows, held_out: Rows | None, scored_run: Path | None) -> Splits:
        args, size, most = self.args, self.mixture.test_split_size, self.script.max_train_samples
        key = self._key
        recorded = None if scored_run is None else recorded_split(scored_run)
        if size and not args.has_first_rules:
            if scored_run is not None and not recorded and rules_of_run(scored_run):
                raise ValueError(
                    f"The run in {scored_run} has no record of held-out prompts, so `test_split_size` may pick "
                    "rows that it was trained on. Name unseen rows with `eval_dataset_name`."
                )
            return split_by_hash(train, size, key, recorded, self.group_by)
        if size:
            train, drawn = split_at_random(train, size, args.seed, is_mixture=not self.script.dataset_name)
            held_out = drawn if held_out is None else held_out
        if held_out is None:
            return Splits(train)
        if args.has_first_rules or scored_run is not None:
            return without_trained_prompts(Splits(_first(train, most), held_out), key, recorded)
        return without_held_out_prompts(train, _first(held_out, self.script.max_eval_samples), key)

    def plan(self, *data: Rows, quiet: bool = False) -> Plan:
        student, entries = self.model.model_name_or_path, read_entries(self.args)
        plan = make_plan(self.args, student, entries, seq2seq=self.job == "seq2seq", data=data, quiet=quiet)
        if self.samples is not None:
            plan.metrics = resolve_metrics(self.samples.eval_metrics)
        return plan

    def check_metrics(self, plan: Plan, held_out: Rows | None) -> None:
        check_own_metrics(plan, held_out)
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
        return kind(student, args=self.args, train_dataset=train, eval_dataset=held_out, peft_config=peft_config)


def _first(dataset: Rows | None, count: int | None) -> Rows | None:
    if dataset is None or count is None:
        return dataset
    return dataset.take(min(count, len(dataset)) if hasattr(dataset, "__len__") else count)


def parser_of(job: str) -> TrlParser:
    config = getattr(gkd_plus, f"{JOBS[job][0]}Config")
    groups = (ScriptArguments, config, ModelConfig, DatasetMixtureConfig, *([SampleArguments] if job == "sft" else []))
    parser = TrlParser(groups, prog=f"gkd-plus {job}")
    parser.set_defaults(lora_task_type=JOBS[job][1])
    if not torch.accelerator.is_available():  # Otherwise TRL's default of bf16 is an error.
        parser.set_defaults(use_cpu=True, bf16=False)
    return parser


def parse_recipe(job: str, argv: list[str] | None) -> Recipe:
    recipe = Recipe(job, *parser_of(job).parse_args_and_config(argv))
    model = recipe.model
    kwargs = {"revision": model.model_revision, "dtype": model.dtype, "attn_implementation": model.attn_implementation}
    if (quantization := get_quantization_config(model)) is not None:
        kwargs |= {"quantization_config": quantization, "device_map": get_kbit_device_map()}
    given = {key: value for key, value in kwargs.items() if value is not None}
    recipe.args.model_init_kwargs = given | (recipe.args.model_init_kwargs or {})
    return recipe
