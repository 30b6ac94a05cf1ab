"""Mistakes about metrics that would otherwise show only at the first evaluation."""

import difflib
from collections.abc import Iterable
from itertools import islice

from ..data.prepare import Rows, named_splits, own_cells
from ..evaluation.metrics import Metric, OwnMetric
from ..evaluation.rewards import EXTRAS
from ..evaluation.text import COMPARISONS, USUAL
from ..report.results import BEHAVIOUR
from ..types import Row
from .plan import Plan


def check_own_metrics(plan: Plan, held_out: Rows) -> None:
    """That the evaluation rows have the columns that each of the user's functions takes."""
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
    if (wanted := plan.args.metric_for_best_model) is None or held_out is None:
        return
    names = [*_logged(plan), *others]
    if isinstance(held_out, dict):
        names = [f"{split}_{name}" for split in held_out for name in names]
    if (name := wanted.removeprefix("eval_")) not in names:
        close = [each for each in names if each.endswith(f"_{name}")] or difflib.get_close_matches(name, names, n=1)
        raise ValueError(
            f"`metric_for_best_model` is {wanted!r}, which evaluation does not log. "
            f"{f'Did you mean `{close[0]}`? ' if close else ''}It logs: {', '.join(names)}. "
            "`eval_metrics` adds measures of samples."
        )


def _logged(plan: Plan) -> list[str]:
    args = plan.args
    names = ["loss", "entropy", *(("divergence", "top1_agreement") if plan.has_teacher else ())]
    if args.ce_weight or not plan.has_teacher:
        names.append("cross_entropy")
    names += [f"teachers/{each}/{name}" for each in plan.teacher_ids for name in ("divergence", "top1_agreement")]
    if args.hidden_weight:
        names += ["hidden_loss", *(["encoder_hidden_loss"] if plan.student.config.is_encoder_decoder else [])]
    if plan.generation is None:
        names += ["mean_token_accuracy", "aux_loss", "num_tokens"]
    elif plan.generation.eval_generate:
        measures = [*(metric.name for metric in plan.metrics), *USUAL, *BEHAVIOUR]
        names += [f"sample_{name}" for name in dict.fromkeys(measures) if name != "divergence" or plan.scores_any_row]
    return [*names, "runtime", "samples_per_second", "steps_per_second"]
