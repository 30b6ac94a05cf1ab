"""`eval_metrics`: the built-in task metrics, and a user's own functions."""

import difflib
import inspect
import math
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, Protocol, Self

from . import text

Function = Callable[..., Sequence[float | None]]
_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "references")


@dataclass(frozen=True)
class Sample:
    question: str  # The prompt as the row has it, without the chat template.
    completion: str
    ids: list[int]
    reference: str | None
    columns: Mapping[str, Any]


class Metric(Protocol):
    @property
    def name(self) -> str: ...

    def scores(self, samples: Sequence[Sample]) -> list[float | None]:
        """None for a sample to which it does not apply."""


@dataclass(frozen=True)
class BuiltIn:
    name: str

    def scores(self, samples: Sequence[Sample]) -> list[float | None]:
        if self.name == "valid_json":
            return [text.valid_json(each.completion) for each in samples]
        compare = text.COMPARISONS[self.name]
        return [compare(each.completion, each.reference) if each.reference else None for each in samples]


BUILT_IN = (*text.COMPARISONS, "valid_json")


@dataclass(frozen=True)
class OwnMetric:
    """It is called like a reward function of TRL's, with only the arguments that it takes."""

    name: str
    function: Function

    def refuse_unless_callable_with(self, columns: Iterable[str]) -> None:
        given = {*_ALWAYS_GIVEN, *columns}
        if missing := [name for name in self._needed() if name not in given]:
            raise ValueError(
                f"The metric `{self.name}` takes {missing}, but the evaluation rows give it only {sorted(given)}."
            )

    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())

    def _needed(self) -> list[str]:
        named = (p for p in self._parameters() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL))
        return [p.name for p in named if p.default is p.empty]

    def scores(self, samples: Sequence[Sample]) -> list[float | None]:
        """A function that must have `references` is not given the samples that have none."""
        applies = [each.reference is not None or "references" not in self._needed() for each in samples]
        scores = iter(self._called_on(list(compress(samples, applies))) if any(applies) else ())
        return [next(scores) if given else None for given in applies]

    def _called_on(self, samples: Sequence[Sample]) -> list[float | None]:
        arguments, parameters = _arguments(samples), self._parameters()
        if not any(p.kind == p.VAR_KEYWORD for p in parameters):
            arguments = {p.name: arguments[p.name] for p in parameters if p.name in arguments}
        # A column that no row of this batch has is empty for each of them.
        arguments = {name: [None] * len(samples) for name in self._needed()} | arguments
        try:
            values = self.function(**arguments)
        except Exception as error:
            raise ValueError(f"The metric `{self.name}` raised {type(error).__name__}: {error}") from error
        try:
            scores = [None if value is None else float(value) for value in values]
        except (TypeError, ValueError):
            scores = []
        if len(scores) != len(samples) or any(score is not None and math.isinf(score) for score in scores):
            raise ValueError(
                f"The metric `{self.name}` must return a list with a finite number, or None, for each of its "
                f"{len(samples)} completions. It returned {str(values)[:80]}."
            )
        return [None if score is None or math.isnan(score) else score for score in scores]


def _arguments(samples: Sequence[Sample]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for each in samples for name in each.columns)
    arguments = {name: [each.columns.get(name) for each in samples] for name in names}
    arguments |= {"completion_ids": [each.ids for each in samples], "references": [each.reference for each in samples]}
    if all(isinstance(each.columns.get("prompt"), list) for each in samples):  # TRL gives such rows turns, not text.
        turns = [[{"role": "assistant", "content": each.completion}] for each in samples]
        return arguments | {"prompts": arguments["prompt"], "completions": turns}
    return arguments | {
        "prompts": [each.question for each in samples],
        "completions": [each.completion for each in samples],
    }


class NamedFunction(str):
    """A function in a config. It is stored and logged as its name, since a lambda can be neither pickled nor JSON."""

    function: Function

    @classmethod
    def of(cls, function: Function, number: int) -> Self:
        inner = getattr(function, "func", function)  # Of a `functools.partial`.
        name = getattr(inner, "__name__", type(inner).__name__)
        named = cls(name if name.isidentifier() else f"metric_{number}")
        named.function = function
        return named

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self


def resolve_metrics(specs: Sequence[str] | None) -> list[Metric]:
    metrics = [_resolved(spec) for spec in specs or ()]
    names = [metric.name for metric in metrics]
    for name in names:
        if names.count(name) > 1 or name in ("stop_rate", "length", "repetition", "divergence"):
            raise ValueError(f"The name of the metric `{name}` is taken by another measure. Rename the function.")
    return metrics


def _resolved(spec: str) -> Metric:
    if isinstance(spec, NamedFunction):
        return OwnMetric(str(spec), spec.function)
    if spec in BUILT_IN:
        return BuiltIn(spec)
    home, colon, name = spec.rpartition(":")
    if not colon:
        close = difflib.get_close_matches(spec, BUILT_IN, n=1, cutoff=0.4)
        raise ValueError(
            f"`eval_metrics` has {spec!r}. {f'Did you mean `{close[0]}`? ' if close else ''}Choose out of "
            f"{', '.join(BUILT_IN)}, or name a function of your own as `module:function` or `file.py:function`."
        )
    if os.getcwd() not in sys.path:  # As under `python -m`. An installed command does not look there by itself.
        sys.path.append(os.getcwd())
    try:
        function = runpy.run_path(home)[name] if home.endswith(".py") else pkgutil.resolve_name(spec)
    except (ImportError, OSError, AttributeError, KeyError, SyntaxError, ValueError) as error:
        raise ValueError(f"Cannot load the metric {spec!r} ({type(error).__name__}: {error}).") from error
    if not callable(function):
        raise ValueError(f"The metric {spec!r} is not a function.")
    return OwnMetric(name, function)
