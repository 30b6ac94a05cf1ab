"""Mistakes about metrics and evaluation rows that would otherwise show only at the first evaluation."""

import difflib
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from ..config.options import checked_columns
from ..config.plan import Plan
from ..core.distributed import note, rank
from ..data.formats import read_example
from ..data.groups import groups_in, written_cells
from ..data.held_out import prompt_key, shared_prompts
from ..data.prepare import Rows, named_splits, own_cells
from ..metrics.functions import Metric, OwnMetric
from ..metrics.json_fields import field_names
from ..metrics.labels import MACRO_F1, labels_of
from ..metrics.text import COMPARISONS, USUAL
from ..report.results import BEHAVIOUR
from ..rollouts.reward_functions import EXTRAS
from ..teachers.wrappers.routed import Routed
from ..types import Row


def check_own_metrics(plan: Plan, held_out: Rows) -> None:
    """That the evaluation rows have the column of their groups, and those that the user's functions take."""
    for _, dataset in named_splits(None, held_out) if plan.options.eval_group_by else ():
        groups_in(dataset, str(plan.options.eval_group_by))
    _check_columns(plan.metrics, held_out, _environments(plan))


def check_rewards(plan: Plan, training: Rows) -> None:
    """That the training rows have what the reward functions need."""
    _check_columns(plan.rewards, training, [*EXTRAS, *_environments(plan)])
    compared = [each.name for each in plan.rewards if each.name in COMPARISONS and not isinstance(each, OwnMetric)]
    rows = (Row([], [], columns=own_cells(item)) for item in islice(training or (), 1000))
    if compared and training is not None and not any(map(plan.answer_of, rows)):
        raise ValueError(
            f"The reward `{compared[0]}` compares a sample with its row's answer. Give the rows answers: a "
            "`completion` beside a `prompt`, or an `answer` beside a `question`."
        )


def _environments(plan: Plan) -> list[str]:
    return ["environments"] if plan.toolbox is not None and plan.toolbox.factories else []


def _check_columns(functions: list[Metric], splits: Rows, extras: list[str]) -> None:
    own = [each for each in functions if isinstance(each, OwnMetric)]
    for _, dataset in named_splits(None, splits) if own else ():
        columns = {name for item in islice(dataset, 100) for name in own_cells(item)}
        for each in own:
            each.refuse_unless_callable_with([*columns, *extras])


def check_best_metric(plan: Plan, held_out: Rows, others: Iterable[str] = ()) -> None:
    """`others` are the names that evaluation logs beside our own."""
    if (wanted := plan.args.metric_for_best_model) is None or held_out is None or plan.args.terms:
        return
    names = [
        f"{split}_{name}" if isinstance(held_out, dict) else name
        for split, dataset in named_splits(None, held_out)
        for name in (*_logged(plan, dataset), *others)
    ]
    if (name := wanted.removeprefix("eval_")) not in names:
        close = [each for each in names if each.endswith(f"_{name}")] or difflib.get_close_matches(name, names, n=1)
        raise ValueError(
            f"`metric_for_best_model` is {wanted!r}, which evaluation does not log. "
            f"{f'Did you mean `{close[0]}`? ' if close else ''}It logs: {', '.join(names)}. "
            "`eval_metrics` adds measures of samples."
        )


def _logged(plan: Plan, held_out: Rows) -> list[str]:
    args = plan.args
    names = ["loss", "entropy", *(("divergence", "top1_agreement") if plan.has_teacher else ())]
    if args.ce_weight or not plan.has_teacher:
        names.append("cross_entropy")
    ids = plan.teacher.ids if isinstance(plan.teacher, Routed) else ()
    names += [f"teachers/{each}/{name}" for each in ids for name in ("divergence", "top1_agreement")]
    if args.hidden_weight:
        names += ["hidden_loss", *(["encoder_hidden_loss"] if plan.is_seq2seq else [])]
    if plan.generation is None:
        names += ["mean_token_accuracy", "aux_loss", "num_tokens"]
    elif plan.generation.eval_generate:
        measures = sample_names(plan.metrics, held_out, plan.options.eval_group_by, args.dataset_columns)
        names += [f"sample_{name}" for name in measures if name != "divergence" or plan.scores_any_row]
    return [*names, "runtime", "samples_per_second", "steps_per_second"]


def sample_names(metrics: list[Metric], held_out: Rows, group_by: str | None, columns: Any) -> list[str]:
    """Of the means that an evaluation of these rows will have."""
    asked, references = [metric.name for metric in metrics], []
    for cells in written_cells(held_out):
        with suppress(ValueError):  # Encoding will name such a row.
            example = read_example(cells, checked_columns(columns))
            references += [example.answer] if example and example.answer else []
    may_be_labels = not references or labels_of(references)  # Without answers, the teacher's stand in.
    names = [*asked, *USUAL, *BEHAVIOUR, *([MACRO_F1] if may_be_labels else []), *field_names(references)]
    groups = groups_in(held_out, group_by) if group_by else []
    return list(dict.fromkeys(names + [f"{name}/{group}" for name in asked for group in groups]))


def note_shared_prompts(plan: Plan, train: Rows, held_out: Rows) -> None:
    """A caller who passes the same rows for both may mean it."""
    columns, text_field = checked_columns(plan.args.dataset_columns), getattr(plan.args, "dataset_text_field", "text")
    key = partial(prompt_key, columns=columns, text_field=text_field)
    for name, rows in named_splits(None, held_out) if rank() == 0 else ():
        if count := shared_prompts(train, rows, key):
            note(f"{count:,} rows of the {name} set have a training prompt, so their scores are not of unseen rows.")
