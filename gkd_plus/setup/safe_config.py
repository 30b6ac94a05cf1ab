"""What every config of ours does differently from the library's config that it extends."""

import copy
import re
from dataclasses import fields
from typing import TYPE_CHECKING, Any, ClassVar, Self

from ..output import data_rules
from ..private import is_hidden, without_secrets

_LOWER_IS_BETTER = re.compile(
    r"(.*[_/])?(divergence|cross_entropy|repetition|perplexity|runtime|wer|cer|mse|mae|error(_rate)?)|.*loss"
)


class _Unset:
    def __repr__(self) -> str:
        return "None"


# The default of a length. It becomes None, but unlike a None that was given, it yields to a stored run's own length.
UNSET: Any = _Unset()


def lower_is_better(metric: str | None) -> bool:
    return bool(_LOWER_IS_BETTER.fullmatch(metric or ""))


if TYPE_CHECKING:
    from transformers import TrainingArguments as _Arguments
else:  # As a base class, its defaults would take the place of those of TRL's configs.
    _Arguments = object


class SafeConfig(_Arguments):
    """It goes before the library's config in a class's bases. Copies keep the secrets, and nothing else does."""

    FIRST_LENGTHS: ClassVar[dict[str, int]] = {}  # The defaults under the first data rules.
    data_rules = data_rules.CURRENT
    _unset_lengths: tuple[str, ...] = ()

    def __init_subclass__(cls) -> None:
        if "__repr__" not in vars(cls):  # `dataclass` would write one that shows everything.
            cls.__repr__ = SafeConfig.__str__  # type: ignore[assignment]

    def __post_init__(self) -> None:
        self.settle_lengths()
        if self.greater_is_better is None and lower_is_better(self.metric_for_best_model):  # type: ignore[has-type]
            self.greater_is_better = False
        super().__post_init__()

    def settle_lengths(self) -> None:
        self._unset_lengths = tuple(name for name in self.FIRST_LENGTHS if isinstance(getattr(self, name), _Unset))
        self.__dict__.update(dict.fromkeys(self._unset_lengths))

    @property
    def has_first_rules(self) -> bool:
        return self.data_rules == data_rules.FIRST

    def follow_data_rules(self, rules: int) -> None:
        """For a run or a cache that was stored under those."""
        if rules == data_rules.FIRST:
            self.data_rules = rules
            self.__dict__.update(
                {name: getattr(self, name) or self.FIRST_LENGTHS[name] for name in self._unset_lengths}
            )

    def ready_for_a_trainer(self) -> None:
        # Our trainers always save on SIGTERM. Trainer's own way would do so within a step, and on single ranks.
        self.enable_jit_checkpoint = False
        if lost := [name for name, value in vars(self).items() if is_hidden(value)]:
            raise ValueError(f"This config was stored without the secret in `{lost[0]}`. Set that option again.")

    def to_dict(self) -> dict[str, Any]:
        return without_secrets(super().to_dict())

    def __str__(self) -> str:
        shown = without_secrets({each.name: getattr(self, each.name) for each in fields(self)})
        return f"{type(self).__name__}(\n{''.join(f'{name}={shown[name]},{chr(10)}' for name in sorted(shown))})"

    def __getstate__(self) -> dict[str, Any]:
        return without_secrets(vars(self))

    def __copy__(self) -> Self:
        return self._with(self.__dict__)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self._with(copy.deepcopy(self.__dict__, memo))

    def _with(self, state: dict[str, Any]) -> Self:
        result = object.__new__(type(self))
        result.__dict__.update(state)
        return result
