"""Scores a saved classifier or embedding model, its base and its teacher. The first rank does that alone."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from ..config.plain_teachers import only_teacher
from ..core.distributed import gathered, rank, together
from ..data.pairs import prepare_pairs
from ..data.texts import Cells
from ..encoders.classifier import prepare_texts, task_for
from ..evaluation.classifiers import classifier_records
from ..evaluation.samples import means
from ..models.loading.weights import loading_kwargs
from ..output.folder import RunFolder
from ..report.stored import Stored, write_costs, write_samples
from ..trainers.classifier import classifiers_of
from .recipes.recipe import Recipe

Results = dict[str, dict[str, float]]  # Each role's means. Those of a further set begin with its name and a dot.
Measured = Iterator[tuple[str, list[Stored], Stored]]  # For each role, its records and its costs.


def evaluation_sets(recipe: Recipe) -> dict[str, list[Cells]]:
    """The main one has no name. All ranks must call this."""
    args, teacher = recipe.args, only_teacher(recipe.args, None)
    prepare: Callable[..., Any] = partial(prepare_pairs, reads_scores=teacher is None)
    if recipe.job == "classifier":
        if teacher is None:
            return {}  # Its trainer says what is missing.
        kwargs = loading_kwargs(teacher.init_kwargs, args.trust_remote_code)
        prepare = partial(prepare_texts, task=task_for(teacher.model, kwargs))
    sets = {"": recipe.rows.verdict, **recipe.rows.further} if recipe.rows.verdict is not None else {}
    return {name: list(prepare(rows, name or "eval", args.dataset_columns)) for name, rows in sets.items()}


def measure_encoders(recipe: Recipe, students: dict[str, str]) -> Results:
    """`students` are the `base` and the `student`."""
    sets, results = evaluation_sets(recipe), defaultdict[str, dict[str, float]](dict)
    measure, folder = (
        _classifiers if recipe.job == "classifier" else _embedders,
        RunFolder(Path(recipe.args.output_dir)),
    )
    with together():
        for name, rows in sets.items() if rank() == 0 else ():
            for role, records, costs in measure(recipe.args, students, rows):
                with folder.writing() as place:
                    write_samples(place, f"{role}@{name}" if name else role, 0, records)
                results[role] |= {f"{name}.{key}" if name else key: x for key, x in means(records, []).items()}
                if not name and role != "base":
                    write_costs(folder.path, role, costs)
    return gathered([dict(results)])[0]


def _timed(model: nn.Module, answer: Callable[[], list]) -> tuple[list, Stored]:
    start, answers = time.perf_counter(), answer()
    pace = len(answers) / (time.perf_counter() - start)
    return answers, {"parameters": sum(each.numel() for each in model.parameters()), "rows_a_second": pace}


def _classifiers(args: Any, students: dict[str, str], rows: list[Cells]) -> Measured:
    models = classifiers_of(args, only_teacher(args, None), *students.values())
    for role, each in zip(("teacher", *students), models, strict=True):
        each.model.to(args.device)
        each.answers(rows[:1], 1)  # The first call is slow.
        answers, costs = _timed(each.model, partial(each.answers, rows, args.eval_batch_size))
        if role == "teacher":
            teachers = answers
        yield role, classifier_records(models[0].task, rows, answers, teachers), costs


def _embedders(args: Any, students: dict[str, str], rows: list[Cells]) -> Measured:
    from ..encoders.embedders import Embedder, load_embedder, load_ranker  # They need an extra.
    from ..encoders.pair_batches import give_prompts
    from ..evaluation.embedders import Search

    search, found = Search(rows), {}
    for role, name in students.items():
        model = load_embedder(name, args)
        give_prompts(model, args.prompts)
        found[role] = _timed(model, partial(search.found_by, Embedder(model, 1.0)))
    if entry := only_teacher(args, None):
        teacher = load_ranker(entry, args)
        if isinstance(teacher, Embedder):
            found["teacher"] = _timed(teacher.model, partial(search.found_by, teacher))
        elif not search.is_plain:
            found["teacher"] = _timed(teacher.model, partial(search.reranked_by, teacher, found["student"][0]))
    for role, (texts, costs) in found.items():
        yield role, search.records(texts, found["teacher"][0] if "teacher" in found else None), costs
