"""What every config of ours does differently from the library's config that it extends."""

import copy
from dataclasses import MISSING, fields, is_dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from transformers import TrainingArguments

from ..core import data_rules
from ..core._compat import json_options
from ..core.distributed import note
from ..core.secrets import is_hidden, without_secrets
from ..metrics.direction import lower_is_better
from .declaring import check_declared
from .foreign_options import gold_hint


class _Unset:
    def __repr__(self) -> str:
        return "None"


# The default of a length. It becomes None, but unlike a None that was given, it yields to a stored run's own length.
UNSET: Any = _Unset()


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
        # transformers parses these options when a flag gives them as JSON.
        types = {
            name: str(kind) for each in cls.__mro__ for name, kind in vars(each).get("__annotations__", {}).items()
        }
        mappings = [name for name, kind in types.items() if kind.startswith("dict[") and "| str" in kind]
        cls._VALID_DICT_FIELDS = list({*json_options(cls), *mappings})

    def __post_init__(self) -> None:
        self.settle_lengths()
        if self.greater_is_better is None and lower_is_better(self.metric_for_best_model):  # type: ignore[has-type]
            self.greater_is_better = False
        if self.bf16 is None and not self.use_cpu and not torch.accelerator.is_available():  # type: ignore[has-type]
            self.bf16 = False  # TRL would turn it on, which transformers then refuses.
        super().__post_init__()
        self.check_options()

    def check_options(self) -> None:
        """Runs the `_check` of each class of ours that the config is made of, and then checks each option alone."""
        for kind in type(self).__mro__:
            if "_check" in vars(kind) and kind.__module__.startswith("gkd_plus."):
                vars(kind)["_check"](self)
        check_declared(self)

    @classmethod
    def of(cls, args: TrainingArguments | None, strict: bool = False) -> Self:
        """`args` may be None, one of the classes that this extends, or another trainer's config.

        The options that only that other trainer has are named if they are set. With `strict` they are refused.
        """
        if args is None or isinstance(args, cls):
            return (args or cls()).ready_for_a_trainer()
        defaults = {each.name: each.default for each in fields(cls)}
        foreign = _foreign_options(args, set(defaults))
        changed = [name for name, default in foreign.items() if getattr(args, name) != default]
        unused = f"{cls.__name__} does not have the options {changed or list(foreign)} of {type(args).__name__}"
        if strict and changed:
            advice = f"Use gkd_plus's {cls.__name__}, whose options are listed in docs/reference/options.md."
            raise ValueError(f"{unused}. {advice} {gold_hint(changed)}".strip())
        if changed or (strict and foreign):
            note(f"{unused}, so they have no effect.")
        result = object.__new__(cls)  # Its constructor would set up the ranks and DeepSpeed a second time.
        result.__dict__.update({name: value for name, value in defaults.items() if value is not MISSING} | vars(args))
        result.settle_lengths()
        if result.greater_is_better and lower_is_better(result.metric_for_best_model):  # The library has guessed it.
            note(f"A lower `{result.metric_for_best_model}` is better, so `greater_is_better` is turned off.")
            result.greater_is_better = False
        return result.ready_for_a_trainer()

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

    def ready_for_a_trainer(self) -> Self:
        # Our trainers always save on SIGTERM. Trainer's own way would do so within a step, and on single ranks.
        self.enable_jit_checkpoint = False
        if lost := [name for name, value in vars(self).items() if is_hidden(value)]:
            raise ValueError(f"This config was stored without the secret in `{lost[0]}`. Set that option again.")
        return self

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


def _foreign_options(args: TrainingArguments, known: set[str]) -> dict[str, object]:
    """With their defaults. Options that a user's own class adds are for the user's own code."""
    libraries = (
        kind for kind in type(args).__mro__ if kind.__module__.startswith(("trl.", "transformers.", "gkd_plus."))
    )
    own = (each for each in fields(next(filter(is_dataclass, libraries))) if each.init and each.name not in known)
    return {each.name: each.default if each.default_factory is MISSING else each.default_factory() for each in own}
