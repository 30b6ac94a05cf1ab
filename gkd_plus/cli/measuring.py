"""Scores a saved student, its base and its teacher, each on its own samples. One student is loaded at a time."""

import copy
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from accelerate import Accelerator
from accelerate.utils.memory import clear_device_cache
from transformers import PreTrainedModel

from ..config.encoders import encoder_of, prepared_rows
from ..config.plan import Plan
from ..config.teacher_entries import TeacherEntry, read_entries
from ..core._compat import outside_student_sharding, shadowed
from ..core.distributed import note, together
from ..core.launch import lone_accelerator
from ..data.batching.collator import RowCollator, RowReader
from ..data.batching.lazy_batch import rows_of
from ..data.batching.loader import rank_loader
from ..data.prepare import Rows
from ..evaluation.checks import check_own_metrics
from ..evaluation.models import Evaluation, TeachersAnswers
from ..generation.of_plan import sampling_of
from ..output.folder import RunFolder
from ..report.stored import FORGETTING
from ..trainers.gkd import GKDConfig
from ..trainers.student import load_student, ready_student
from ..types import Row, Teacher
from ..wiring.parts import build_parts, loaded_with
from ..wiring.planning import make_plan
from .measuring_encoders import Results, measure_encoders
from .recipes.recipe import Recipe
from .recipes.splits import run_of

Sets = dict[str, list[list[Row]]]  # This rank's batches of each. The main set has no name.
# Outside the task, nothing of the task applies, and the base takes the teacher's place.
_OUTSIDE = dict.fromkeys(("dataset_columns", "eval_group_by", "tools", "environment_factory", "distillation_mode"))
_OUTSIDE_METRICS = {"eval_metrics": ["token_f1"], "divergence": "reverse_kl", "distill_temperature": 1.0}


def measure_models(recipe: Recipe, student: str) -> Results:
    """Writes the samples to the run's folder. The recipe's data must be open."""
    students = {"base": recipe.base, "student": student}
    if Path(recipe.base).resolve() == run_of(Path(student).resolve()):
        note("The student was saved over the model that it started from, so there is no base to score.")
        del students["base"]
    if recipe.is_of_an_encoder:
        return measure_encoders(recipe, students)
    args, results = _sampling_args(recipe), defaultdict[str, dict[str, float]](dict)
    entries = [_with_base_for_student(each, recipe.base, args.model_init_kwargs) for each in read_entries(args)]
    first = copy.copy(args)
    if recipe.first_student:  # It may have widths that no grid takes.
        first.quantization_aware = None
    base = _plan(recipe, first, recipe.base, entries, recipe.rows.verdict)
    sets = {"": _batches(base, recipe.rows.verdict, "eval"), **_further_batches(recipe, base)}
    plans = {"base": base} if "base" in students else {}
    plans["student"] = _plan(recipe, args, student, entries, recipe.rows.verdict, base)
    _measure(plans, sets, results)
    if recipe.rows.outside and "base" in plans:
        plan = _outside_plan(recipe, student, base)
        _measure({"student": plan}, {FORGETTING: _batches(plan, recipe.rows.outside, FORGETTING)}, results)
    return dict(results)


def check_further_rows(recipe: Recipe) -> None:
    """So that a bad row is found before training, and not after it."""
    rows = recipe.rows
    if rows.further or rows.outside or rows.choosing and recipe.metrics:
        plan = _plan(recipe, _sampling_args(recipe), recipe.base, [], rows.verdict)
        _batches(plan, rows.verdict, "eval")
        _further_batches(recipe, plan)
        if rows.outside:
            _batches(_outside_plan(recipe, recipe.base, plan), rows.outside, FORGETTING)


def _measure(plans: dict[str, Plan], sets: Sets, results: Results) -> None:
    args = plans["student"].args
    accelerator, folder = lone_accelerator(args), RunFolder(Path(args.output_dir)) if args.should_save else None
    teacher: Teacher | None = None
    written = {name: TeachersAnswers() for name in sets}
    for role, plan in plans.items():
        loaded = loaded_with(plan, _whole_student(plan, accelerator), accelerator)
        step = build_parts(plan, loaded, teacher=teacher).step
        teacher, sampling = step.teacher, sampling_of(plan, loaded.student.generation_config)
        for name, batches in sets.items():
            evaluation = Evaluation(plan, step, loaded, sampling, args.divergence_spec(), batches, written[name])
            has_teacher = role == "student" and evaluation.teacher_writes and name != FORGETTING
            for whose in [role, "teacher"] if has_teacher else [role]:
                scores = evaluation.scores(f"{whose}@{name}" if name else whose, 0, folder, whose == "teacher")
                results[whose] |= {f"{name}.{key}" if name else key: value for key, value in scores.items()}
        del loaded, step, evaluation
        clear_device_cache(garbage_collection=True)


def _sampling_args(recipe: Recipe) -> GKDConfig:
    args = copy.copy(recipe.args)
    if recipe.samples is not None:  # SFT's config has no options for sampling.
        args = GKDConfig.of(args)
        args.__dict__.update(vars(recipe.samples))
    args.eval_generate, args.teacher_cache_dir, args.micro_batch_tokens = True, None, None
    args.sequence_parallel_size = 1
    return args


def _plan(
    recipe: Recipe, args: GKDConfig, model: str, entries: list[TeacherEntry], rows: Rows, like: Plan | None = None
) -> Plan:
    """It has the tokenizer of the plan that it is `like`."""
    tokenizer = None if like is None or like.student.image_inputs else like.student.tokenizer
    return make_plan(args, model, entries, tokenizer, recipe.job == "seq2seq", (None, rows), quiet=True, trains=False)


def _outside_plan(recipe: Recipe, student: str, like: Plan) -> Plan:
    args = _sampling_args(recipe)
    args.__dict__.update(_OUTSIDE | _OUTSIDE_METRICS)
    base = TeacherEntry(model=recipe.base, init_kwargs=args.model_init_kwargs, sharding="replicate")
    return _plan(recipe, args, student, [base], recipe.rows.outside, like)


def _further_batches(recipe: Recipe, plan: Plan) -> Sets:
    with shadowed(plan.args, "eval_group_by", None):  # They need not have that column.
        return {name: _batches(plan, rows, f"`{name}`") for name, rows in recipe.rows.further.items()}


def _with_base_for_student(entry: TeacherEntry, base: str, kwargs: object) -> TeacherEntry:
    """A student that taught itself is compared with what it started from."""
    entry = replace(entry, teachers=tuple(_with_base_for_student(each, base, kwargs) for each in entry.teachers))
    return replace(entry, kind=None, model=base, init_kwargs=kwargs) if entry.kind else entry


def _batches(plan: Plan, held_out: Rows, split: str) -> list[list[Row]]:
    rows, args = prepared_rows(plan, held_out, split), plan.args
    check_own_metrics(plan, rows)
    reader = RowReader(RowCollator(encoder_of(plan, training=False), plan.batches), plan.batches)
    with together():
        return [
            rows_of(batch, plan.batches) for batch in rank_loader(rows, reader, args.eval_batch_size, None, args, False)
        ]


def _whole_student(plan: Plan, accelerator: Accelerator) -> PreTrainedModel:
    """Each rank samples from all of it, however it was sharded in training."""
    with outside_student_sharding(), together():
        model = load_student(plan, plan.student.name).eval().requires_grad_(False)
    if len(model.get_input_embeddings().weight) < plan.student.vocab:  # `chat_template_path` has added tokens.
        model.resize_token_embeddings(plan.student.vocab)
    ready_student(plan, model)
    is_placed = getattr(model, "is_quantized", False) or hasattr(model, "hf_device_map")
    return model if is_placed else model.to(accelerator.device)
