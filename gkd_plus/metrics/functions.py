"""`eval_metrics` and `reward_funcs`: the built-in task metrics, and a user's own functions."""

import difflib
import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import compress
from types import MappingProxyType
from typing import Any, Protocol

from transformers import PreTrainedTokenizerBase
from trl.chat_template_utils import parse_response

from ..core.own_code import NamedFunction, call, loaded
from ..data.encode.episodes import OBSERVATION, TURNS
from ..data.formats import FOLDER_COLUMN
from ..data.messages import reasoning_of
from ..types import Row
from . import text, translation

Function = Callable[..., Sequence[float | None]]
ACCEPTANCE = "acceptance_rate"
_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "references")
_NO_EXTRAS: Mapping[str, Any] = MappingProxyType({})


@dataclass(frozen=True)
class Sample:
    question: str  # The prompt as the row has it, without the chat template.
    completion: str
    ids: list[int]
    reference: str | None
    columns: Mapping[str, Any]
    turns: list[dict[str, Any]] | None = None  # If it was parsed. With tools, its `completion` is the last of them.
    said: str | None = None  # Its answer, where the `completion` alone does not show that.

    @property
    def answer(self) -> str:
        """Without its reasoning."""
        return text.without_reasoning(self.completion if self.said is None else self.said)


def sample_of(row: Row, question: str, reference: str | None, tokenizer: PreTrainedTokenizerBase) -> Sample:
    """Of a row that a model has answered."""
    completion = tokenizer.decode(row.last_answer, skip_special_tokens=True).strip()
    columns = {name: cell for name, cell in row.columns.items() if name not in (OBSERVATION, TURNS, FOLDER_COLUMN)}
    if observation := row.columns.get(OBSERVATION):
        question += observation
        if isinstance(asked := columns.get("prompt"), list) and isinstance(asked[-1].get("content"), str):
            columns["prompt"] = [*asked[:-1], asked[-1] | {"content": asked[-1]["content"] + observation}]
    ids, turns = [row.labels[i] for i in row.supervised], row.columns.get(TURNS)
    if turns is None and any(getattr(tokenizer, name, None) for name in ("response_template", "response_schema")):
        turns = [parse_response(tokenizer, ids, row.prompt)]
    return Sample(question, completion, ids, reference, columns, turns, _said(row, turns, tokenizer))


def _said(row: Row, turns: list[dict[str, Any]] | None, tokenizer: PreTrainedTokenizerBase) -> str | None:
    if turns and reasoning_of(turns[-1]):  # The parser takes off only one of the stop tokens.
        last = row.last_answer[-1:]
        is_stop = not tokenizer.decode(last, skip_special_tokens=True)
        return turns[-1]["content"].removesuffix(tokenizer.decode(last) * is_stop)
    starts_thinking = tokenizer.decode(row.prompt[-8:]).rstrip().endswith("<think>")
    return "" if starts_thinking and "</think>" not in tokenizer.decode(row.last_answer) else None


class Metric(Protocol):
    @property
    def name(self) -> str: ...

    def scores(self, samples: Sequence[Sample], extras: Mapping[str, Any] = _NO_EXTRAS) -> list[float | None]:
        """None for a sample to which it does not apply. `extras` are further arguments for a user's function."""


@dataclass(frozen=True)
class BuiltIn:
    name: str

    def scores(self, samples: Sequence[Sample], extras: Mapping[str, Any] = _NO_EXTRAS) -> list[float | None]:
        if self.name == ACCEPTANCE:  # The teacher gives it, as it judges each token.
            return [None] * len(samples)
        if self.name == "valid_json":
            return [text.valid_json(each.answer) for each in samples]
        compare = text.COMPARISONS[self.name]
        return [
            compare(each.answer, text.without_reasoning(each.reference)) if each.reference else None for each in samples
        ]


BUILT_IN = (*text.COMPARISONS, "valid_json", ACCEPTANCE)


@dataclass(frozen=True)
class OwnMetric:
    """It is called like a reward function of TRL's, with only the arguments that it takes."""

    name: str
    function: Function
    role: str = "metric"

    def refuse_unless_callable_with(self, columns: Iterable[str]) -> None:
        given = {*_ALWAYS_GIVEN, *columns}
        if missing := [name for name in self._needed() if name not in given]:
            raise ValueError(
                f"The {self.role} `{self.name}` takes {missing}, but the rows give it only {sorted(given)}."
            )

    @property
    def named_columns(self) -> list[str]:
        """With `prompt`, which says whether it gets turns or text."""
        return ["prompt", *(each.name for each in self._parameters())]

    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())

    def _needed(self) -> list[str]:
        named = (p for p in self._parameters() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL))
        return [p.name for p in named if p.default is p.empty]

    def scores(self, samples: Sequence[Sample], extras: Mapping[str, Any] = _NO_EXTRAS) -> list[float | None]:
        """A function that must have `references` is not given the samples that have none."""
        applies = [each.reference is not None or "references" not in self._needed() for each in samples]
        own = {name: list(compress(x, applies)) if isinstance(x, list) else x for name, x in extras.items()}
        scores = iter(self._called_on(list(compress(samples, applies)), own) if any(applies) else ())
        return [next(scores) if given else None for given in applies]

    def _called_on(self, samples: Sequence[Sample], extras: dict[str, Any]) -> list[float | None]:
        arguments, parameters = _arguments(samples) | extras, self._parameters()
        if not any(p.kind == p.VAR_KEYWORD for p in parameters):
            arguments = {p.name: arguments[p.name] for p in parameters if p.name in arguments}
        # A column that no row of this batch has is empty for each of them.
        arguments = {name: [None] * len(samples) for name in self._needed()} | arguments
        try:
            values = call(self.function, **arguments)
        except Exception as error:
            raise ValueError(f"The {self.role} `{self.name}` raised {type(error).__name__}: {error}") from error
        try:
            scores = [None if value is None else float(value) for value in values]
        except (TypeError, ValueError):
            scores = []
        is_list = len(scores) == len(samples) and not isinstance(values, Mapping | Set | str)
        if not is_list or any(score is not None and math.isinf(score) for score in scores):
            raise ValueError(
                f"The {self.role} `{self.name}` must return a list with a finite number, or None, for each of its "
                f"{len(samples)} completions. It returned {str(values)[:80]}."
            )
        if any(score is not None and math.isnan(score) for score in scores):
            warnings.warn(f"The {self.role} `{self.name}` returned NaN. It counts as None, for no score.", stacklevel=1)
        return [None if score is None or math.isnan(score) else score for score in scores]


def _arguments(samples: Sequence[Sample]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for each in samples for name in each.columns)
    arguments = {name: [each.columns.get(name) for each in samples] for name in names}
    arguments |= {"completion_ids": [each.ids for each in samples], "references": [each.reference for each in samples]}
    if all(isinstance(each.columns.get("prompt"), list) for each in samples):  # TRL gives such rows turns, not text.
        turns = [each.turns or [{"role": "assistant", "content": each.completion}] for each in samples]
        return arguments | {"prompts": arguments["prompt"], "completions": turns}
    return arguments | {
        "prompts": [each.question for each in samples],
        "completions": [each.completion for each in samples],
    }


def resolve_metrics(specs: Sequence[str] | None) -> list[Metric]:
    metrics = [_resolved(spec, "eval_metrics", "metric") for spec in specs or ()]
    names = [metric.name for metric in metrics]
    for name in names:
        if names.count(name) > 1 or name in ("stop_rate", "length", "repetition", "divergence"):
            raise ValueError(f"The name of the metric `{name}` is taken by another measure. Rename the function.")
    return metrics


def resolve_rewards(specs: Sequence[str] | None) -> list[Metric]:
    rewards = [_resolved(spec, "reward_funcs", "reward function") for spec in specs or ()]
    names = [each.name for each in rewards]
    if ACCEPTANCE in names:
        raise ValueError(f"`{ACCEPTANCE}` is no reward. To train for it, set `divergence: tvd`.")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"Two reward functions are named `{repeated[0]}`, which names their logs. Rename one.")
    return rewards


def _resolved(spec: str, option: str, role: str) -> Metric:
    if spec in BUILT_IN and not isinstance(spec, NamedFunction):
        if spec in translation.NAMES:
            translation.scorer(spec)
        return BuiltIn(spec)
    if ":" not in spec and not isinstance(spec, NamedFunction):
        close = difflib.get_close_matches(spec, BUILT_IN, n=1, cutoff=0.4)
        raise ValueError(
            f"`{option}` has {spec!r}. {f'Did you mean `{close[0]}`? ' if close else ''}Choose out of "
            f"{', '.join(BUILT_IN)}, or name a function of your own as `module:function` or `file.py:function`."
        )
    return OwnMetric(spec.rpartition(":")[2], loaded(spec, role), role)
