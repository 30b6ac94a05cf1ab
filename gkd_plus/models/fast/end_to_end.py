"""Finds out by a probe whether a model can take rows that lie end to end, and in which way."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...core._compat import attention_name, can_change_attention, set_text_attention
from ...core.distributed import any_rank, gathered, has_zero3_weights
from ...data.batching.padding import pad
from ..layers import first_position, is_hybrid, keeps_keys
from ..replica import inference
from ..tying import without_peft
from .first_use import described, limit_for, mismatch, passed_on_all_ranks
from .mixers import lay_side_by_side
from .row_attention import NAMES, AttentionName, RowByRow, base_attention, mark_mask_again
from .varlen import LEAST_SHARED, AllRowsAtOnce, Trial, has_kernel

_ATTRIBUTE = "gkd_plus_end_to_end"
_PROBE = [[5, 6, *own] for own in ([7, 8, 9, 10], [11, 12, 13], [14], [4, 3, 15, 8, 7, 10], [16, 9])]
_SECOND = slice(6, 9)  # Where the second row's own tokens lie. It is not the shortest, which lends the opening.


@dataclass(frozen=True)
class Verdict:
    obstacle: str | None = None  # Why the rows must be padded.
    pads_attention: bool = False  # Whether attention gets the rows side by side, as other mixers always do.

    @property
    def obstacle_to_splitting(self) -> str | None:
        return self.obstacle or ("its attention must see whole rows" if self.pads_attention else None)


@dataclass(eq=False)
class EndToEnd:
    """It lies on the model, and a copy that samples shares it. All ranks must first read each property together.

    Nothing is probed before the first use, since a ZeRO-3 model cannot run until the engine has wrapped it.
    """

    model: PreTrainedModel
    role: str
    device: torch.device
    of_all_ranks: Callable[[list[str]], list[str]] = gathered

    def __post_init__(self) -> None:
        vars(without_peft(self.model))[_ATTRIBUTE] = self

    @cached_property
    def verdict(self) -> Verdict:
        if obstacle := obstacle_to_probing(self.model):
            return Verdict(obstacle)
        core, base = without_peft(self.model), base_attention(self.model.config)
        expected, hybrid = self._padded_logits(), is_hybrid(self.model.config)
        set_text_attention(core.config, NAMES[base])  # For good, since checkpointing runs the layers again later.
        self.model.register_forward_pre_hook(mark_mask_again, with_kwargs=True)
        for pads_attention in (False, True):
            if hybrid or pads_attention:
                lay_side_by_side(core, attention_too=pads_attention)
            if not (faults := self.of_all_ranks(self._faults(expected))):
                return Verdict(pads_attention=pads_attention)
        set_text_attention(core.config, base)
        return Verdict(faults[0])

    @cached_property
    def one_call(self) -> bool:
        """Whether the variable-length kernel serves the model."""
        if self.verdict != Verdict() or any_rank(not has_kernel(self.device)):
            return False
        plain = _probes_rows()
        trial = Trial(plain.shared, plain.rest, self.device)
        fast, expected = self._logits(trial), self._logits(plain)
        fault, otherwise = trial.fault or mismatch("logits", fast, expected), f"the {self.role} attends row by row"
        return passed_on_all_ranks(fault, otherwise) and not any_rank(not trial.used_kernel)

    @property
    def pads_to_the_longest(self) -> bool:
        """Whether some layers get all rows in one batch, and so take the memory of padded rows."""
        return (self.verdict.pads_attention or is_hybrid(self.model.config)) and has_zero3_weights(self.model)

    def decide(self) -> Verdict:
        """Makes every probe now, while all ranks are at one place. Later, a rank may have no rows."""
        return Verdict() if self.one_call else self.verdict

    def obstacle(self) -> str | None:
        return self.verdict.obstacle

    def rows(self, lengths: list[int], openings: list[list[int]]) -> RowByRow:
        """For rows of these `lengths`. What their `openings` have in common may be computed once."""
        shared = shared_length(openings)
        if self.one_call and shared < LEAST_SHARED:
            shared = 0
        rest = [length - shared for length in lengths]
        return AllRowsAtOnce(shared, rest, self.device) if self.one_call else RowByRow(shared, rest)

    def inputs(self, flat: RowByRow, rows: list[list[int]]) -> dict[str, Any]:
        if not isinstance(attention_name(self.model.config), AttentionName):  # The rows would attend to each other.
            raise ValueError(f"The {self.role}'s attention was changed during the run. Build the trainer again.")
        return flat.inputs(rows, self.device, first_position(self.model))

    def _faults(self, expected: Tensor) -> list[str]:
        """The second row is made of NaNs. They show the least leak into a later row, which 16 bits would blur."""
        try:
            with self.model.get_input_embeddings().register_forward_hook(_spoil_second_row):
                found = self._logits(_probes_rows())
        except Exception as error:
            self._padded_logits()  # ZeRO-3 and FSDP put their state in order at the end of a whole pass.
            return [described(error)]
        fault = mismatch("logits", found, expected, limit_for(self.model, expected))
        return ["one row's tokens reach the next" if found.isnan().any() else fault] if fault else []

    def _logits(self, rows: RowByRow) -> Tensor:
        """Of the rows after the second."""
        with inference(self.model):
            return self.model(**self.inputs(rows, _PROBE), use_cache=False)["logits"][0, _SECOND.stop :]

    def _padded_logits(self) -> Tensor:
        with inference(self.model):
            logits = self.model(input_ids=pad(_PROBE, 0).to(self.device), use_cache=False)["logits"]
        shared = shared_length(_PROBE)
        return torch.cat([own[shared : len(row)] for own, row in zip(logits[2:], _PROBE[2:], strict=True)])


def _spoil_second_row(module: nn.Module, args: object, embedded: Tensor) -> Tensor:
    embedded = embedded.clone()
    embedded[:, _SECOND] = torch.nan
    return embedded


def _probes_rows() -> RowByRow:
    shared = shared_length(_PROBE)
    return RowByRow(shared, [len(row) - shared for row in _PROBE])


def shared_length(openings: list[list[int]]) -> int:
    return len(commonprefix(openings)) if len(openings) > 1 else 0  # type: ignore[type-var]


def end_to_end_of(model: PreTrainedModel) -> EndToEnd | None:
    return vars(without_peft(model)).get(_ATTRIBUTE)


def probe_of(model: PreTrainedModel, role: str, device: torch.device) -> EndToEnd:
    """A student that is also a teacher is probed once. One from an earlier run may have changed since its probe."""
    known = end_to_end_of(model)
    return known if known and known.model is model and "verdict" not in vars(known) else EndToEnd(model, role, device)


def is_prompt_tuned(model: PreTrainedModel) -> bool:
    return any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values())


def arguments_of(model: PreTrainedModel) -> set[str]:
    return set(inspect.signature(type(without_peft(model)).forward).parameters)


def obstacle_to_rows(model: PreTrainedModel) -> str | None:
    """What keeps a causal model's rows from lying at any place in a batch, as far as is known without running it."""
    if is_prompt_tuned(model):
        return "prompt tuning puts tokens in front of each row"
    if "cache" not in arguments_of(model):
        return "it takes no cache"
    if "position_ids" not in arguments_of(model) and keeps_keys(model.config):
        return "it takes no `position_ids`"
    return None


def obstacle_to_probing(model: PreTrainedModel) -> str | None:
    base = base_attention(model.config)
    if keeps_keys(model.config) and not can_change_attention(without_peft(model)):
        return obstacle_to_rows(model) or "its attention cannot be replaced"
    return obstacle_to_rows(model) or (None if base in NAMES else f"it uses `{base}`")
