"""The teachers of a trainer that has no step. Each is a whole model on every rank."""

from pathlib import Path
from typing import Any

from ..models.loading.overwriting import refuse_to_overwrite_teacher
from .teacher_entries import TeacherEntry, read_entries


def plain_teachers(args: Any, given: Any) -> list[TeacherEntry]:
    """`given` is the trainer's own `teacher_model`: a name, a model, or a list of those."""
    if given is None or args.teachers:
        entries = read_entries(args, given)
    else:
        models = given if isinstance(given, list | tuple) else [given]
        if args.teacher_model_init_kwargs and not all(isinstance(each, str | Path) for each in models):
            raise ValueError("`teacher_model_init_kwargs` has no effect on a teacher that is loaded. Leave it out.")
        entries = [TeacherEntry(model=each, init_kwargs=args.teacher_model_init_kwargs) for each in models]
    is_routed = any(entry.id and entry.weight is None for entry in entries)
    if is_routed or any(set(each) - {"model", "init_kwargs", "weight"} for each in args.teachers or ()):
        raise ValueError("This trainer takes `teachers` with only a `model`, its `init_kwargs` and a `weight`.")
    refuse_to_overwrite_teacher(args.output_dir, *(name_of(entry.model) for entry in entries))
    return entries


def only_teacher(args: Any, given: object) -> TeacherEntry | None:
    entries = plain_teachers(args, given)
    if entries[1:] or any(entry.weight is not None for entry in entries):
        raise ValueError("This trainer takes one of `teachers`, with only a `model` and its `init_kwargs`.")
    return next(iter(entries), None)


def name_of(model: object) -> str:
    if isinstance(model, str | Path):
        return str(model)
    return str(getattr(getattr(model, "transformers_model", model), "name_or_path", ""))
