"""What the parts of a step hand to each other, and the four protocols that the parts follow."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, Self

import torch
from torch import Tensor, nn

from .losses.functional import IGNORE
from .losses.targets import Projection, Targets

if TYPE_CHECKING:
    from .generation.settings import Sampling
    from .vision.pictures import Picture

# What a model can be asked for. Terms name these in `needs` and `reads`, and teachers in `provides`.
LOGITS = "logits"  # Of the targets: a student's as a `Projection`, and a teacher's as any `Targets`.
WHOLE_LOGITS = "whole_logits"  # At every position of the model's own layout.
STATES = "states"  # A layer's output. Terms ask for each by its `layer_name`.
ROUTER_LOSS = "router_loss"  # A mixture of experts' balancing loss.
COMPLETIONS = "completions"  # The teacher can write answers too.
EVERYTHING = frozenset({LOGITS, WHOLE_LOGITS, STATES, COMPLETIONS})

# Per-token fields that rollouts add to the student's samples.
ADVANTAGES = "advantages"
SAMPLING_LOG_PROBS = "sampling_log_probs"

# Who wrote a row's answer. A filler has no loss: a rank that got no rows runs one to keep in step with the others.
Source = Literal["dataset", "student", "teacher", "filler"]
# Each name's sum and count, which are logged as one mean over ranks and steps. Tensors stay on the device until then.
Stats = Mapping[str, tuple[Tensor | float, Tensor | float]]
Log = Callable[[str, float, float], None]  # Takes a name, a sum and a count.


def layer_name(stack: str, index: int) -> str:
    """`stack` is `layers`, or `encoder_layers` in an encoder-decoder. `index` counts from 0."""
    if index < 0:
        raise ValueError(f"Layers are counted from 0, so there is no layer {index}.")
    return f"{STATES}/{stack}/{index}"


@dataclass(frozen=True, eq=False)
class Collated:
    """Where a row lies in the batch that somebody else's collator made."""

    batch: Mapping[str, Any]
    own_keys: tuple[str, ...]  # Those beyond the usual tokens, masks and labels.
    rows: int
    index: int
    places: Sequence[int]  # Of the row's labels, in the flattened batch.


@dataclass(frozen=True)
class Row:
    """One sequence, unpadded. `labels` are as long as `input_ids`, unshifted, and -100 where there is no loss."""

    input_ids: list[int]
    labels: list[int]
    prompt: list[int] = field(default_factory=list)  # What a model continues when it writes the answer itself.
    source: Source = "dataset"
    columns: Mapping[str, Any] = field(default_factory=dict)  # The data set's cells, and a collator's own keys.
    per_token: Mapping[str, Sequence[float]] = field(default_factory=dict)  # Each has one value for each label.
    collated: Collated | None = None
    images: tuple["Picture", ...] = ()  # Those whose tokens are in the prompt, in order.
    shared_by: int = 1  # How many ranks have this row, and each run a slice of it.

    @property
    def image_key(self) -> bytes:
        """Rows with the same tokens may still show different images."""
        return b"".join(image.digest for image in self.images)

    @property
    def size(self) -> int:
        """The tokens that a model runs on."""
        return len(self.input_ids)

    @cached_property
    def supervised(self) -> list[int]:
        """The indices of the labels that get a loss, which are the row's targets. Nothing predicts the first token."""
        return [index for index, label in enumerate(self.labels) if label != IGNORE and index > 0]

    @property
    def last_answer(self) -> list[int]:
        """The last run of targets. It is empty if the row ends with a question."""
        if self.input_ids == self.prompt:
            return []
        end = max((i + 1 for i in self.supervised), default=0)
        start = max((i + 1 for i in range(end) if self.labels[i] == IGNORE), default=0)
        return self.labels[start:end]

    def completed(self, completion: list[int], source: Source) -> Self:
        """This row with another answer. The per-token fields describe the old one, so they stay behind."""
        ids, labels = self.prompt + completion, [IGNORE] * len(self.prompt) + completion
        return replace(self, input_ids=ids, labels=labels, source=source, per_token={})

    def with_per_token(self, name: str, values: Sequence[float]) -> Self:
        """`values` has one for each target."""
        at = dict(zip(self.supervised, values, strict=True))
        return replace(self, per_token={**self.per_token, name: [at.get(i, 0.0) for i in range(len(self.labels))]})

    def as_filler(self) -> Self:
        return replace(self, labels=[IGNORE] * len(self.labels), source="filler")


class Seq2SeqRow(Row):
    """`input_ids` and `prompt` are an encoder-decoder's source, and `labels` are its target."""

    @property
    def size(self) -> int:
        return len(self.input_ids) + len(self.labels)

    @cached_property
    def supervised(self) -> list[int]:
        return [index for index, label in enumerate(self.labels) if label != IGNORE]

    @property
    def last_answer(self) -> list[int]:
        return [self.labels[index] for index in self.supervised]

    def completed(self, completion: list[int], source: Source) -> Self:
        return replace(self, labels=completion, source=source, per_token={})


FILLER = Row([0, 0], [IGNORE, IGNORE], [0], "filler")


def count_targets(rows: Sequence[Row]) -> int:
    """The number of tokens in these rows that get a loss."""
    return sum(len(row.supervised) for row in rows)


class OverTargets:
    """For a term that is a mean over the targets."""

    def count(self, rows: Sequence[Row]) -> int:
        return count_targets(rows)


@dataclass(frozen=True)
class Places:
    """Chosen positions in a `[rows, length]` batch, as indices into its flattened form."""

    indices: Tensor
    length: int

    def select(self, values: Tensor) -> Tensor:
        """`[rows, length, width]` to `[chosen, width]`. Prompt tuning puts positions of its own in front."""
        return values[:, -self.length :].flatten(0, 1).index_select(0, self.indices.to(values.device))


@dataclass(frozen=True)
class Packed:
    """A micro-batch on the device. Whatever the layout, the targets go row by row, and in order within each."""

    rows: Sequence[Row]
    inputs: Mapping[str, Any]  # The model's keyword arguments.
    labels: Tensor  # `[targets]`
    owners: Tensor  # `[targets]`: the index of each target's row.
    places: Mapping[str, Places]  # Under `layers`, the positions that predict the targets.
    # Where ranks share the rows: which of all targets are this rank's. `rows` then has no labels for the others.
    share: slice | None = None

    def per_row(self, values: Sequence[float]) -> Tensor:
        """`[targets]`: each target gets its row's value."""
        return to_device(values, self.labels.device, torch.float32)[self.owners]

    def per_token(self, name: str, default: float | None = None) -> Tensor:
        """`[targets]`: one of the rows' per-token fields. The `default` is for rows that lack it."""
        values = [
            default if default is not None and name not in row.per_token else row.per_token[name][index]
            for row in self.rows
            for index in row.supervised
        ]
        return to_device(values, self.labels.device, torch.float32)


def to_device(values: Sequence[float] | Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Unlike a plain copy, this does not wait for the work that a GPU has queued."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=device.type == "cuda")


@dataclass(frozen=True)
class Scores:
    """What a model says about a micro-batch."""

    logits: Targets | None = None
    values: Mapping[str, Tensor] = field(default_factory=dict)  # Whatever else was asked for, by name.
    stats: Stats = field(default_factory=dict)  # A teacher's own logs.
    # Why a teacher's logits are only stand-ins. To raise it at once would leave the other ranks waiting, so the step
    # runs to its end and then raises it on all of them, before the update.
    failure: Exception | None = None

    def part(self, targets: slice) -> "Scores":
        logits = None if self.logits is None else self.logits.part(targets)
        return replace(self, logits=logits, values={name: each[targets] for name, each in self.values.items()})

    @property
    def projection(self) -> Projection:
        """For the logits of a model whose head is at hand, as the student's always is."""
        assert isinstance(self.logits, Projection)
        return self.logits


class Rollout(Protocol):
    """Decides whose answers a step trains on."""

    def rows(self, batches: Sequence[list[Row]], step: int) -> list[list[Row]]:
        """The step's micro-batches, as many as it was given. All ranks call this together, once a step."""


class Layout(Protocol):
    """Lays rows out as a model's inputs. Nothing else pads them on their way to the loss."""

    def pack(self, rows: Sequence[Row]) -> Packed: ...


# Makes a step's micro-batches from those of its rollout, as many on every rank. All ranks call it together.
Grouping = Callable[[Sequence[list[Row]], Layout], list[list[Row]]]


class Teacher:
    """Scores rows. All ranks call each method together, and a subclass needs only `score`.

    A teacher may hold others in its attributes, alone or in a list or a dict. Each method that it does not define goes
    on to those, so a wrapper cannot forget to update or to save what it wraps.
    """

    # What it provides of all that its inner teachers do. Left out: everything of one, and the logits of several.
    passes_on: ClassVar[frozenset[str] | None] = None
    training = True  # False while it scores for an evaluation.

    @classmethod
    def provides_around(cls, inner: Sequence[frozenset[str]]) -> frozenset[str]:
        """What it will provide around teachers that provide `inner`, unless the class has a `provides` of its own."""
        if isinstance(cls.provides, Set):
            return frozenset(cls.provides)
        usual = EVERYTHING if len(inner) == 1 else frozenset({LOGITS} if cls.score is not Teacher.score else ())
        return (usual if cls.passes_on is None else cls.passes_on).intersection(*inner)

    @cached_property
    def provides(self) -> frozenset[str]:
        return self.provides_around([each.provides for each in self.inner_teachers().values()])

    @cached_property
    def is_remote(self) -> bool:
        """Whether `score` only waits for a server. The student then runs its layers first, and waits at its head."""
        return {each.is_remote for each in self.inner_teachers().values()} == {True}

    def inner_teachers(self) -> dict[str, "Teacher"]:
        """The teachers that it holds, by their folders in a checkpoint. A single one uses this teacher's folder."""
        held = vars(self)
        found = {name: value for name, value in held.items() if isinstance(value, Teacher)}
        found = dict.fromkeys([""], *found.values()) if len(found) == 1 else found
        for group in (value for value in held.values() if isinstance(value, list | tuple | dict)):
            members = group.items() if isinstance(group, dict) else enumerate(group)
            found |= {
                f"teachers/{name}": each for name, each in takewhile(lambda x: isinstance(x[1], Teacher), members)
            }
        folders = {id(each): folder for folder, each in found.items()}  # One that is held twice counts once.
        return {folder: found[folder] for folder in folders.values()}

    def walk(self) -> Iterator["Teacher"]:
        """This teacher, and all that lie within it."""
        yield self
        for each in self.inner_teachers().values():
            yield from each.walk()

    def score(self, rows: Sequence[Row], needs: frozenset[str]) -> AbstractContextManager[Scores]:
        """The scores are valid inside the block, so a sharded head can stay gathered for just that long."""
        (inner,) = self.inner_teachers().values()
        return inner.score(rows, needs)

    def completions(self, rows: Sequence[Row], sampling: "Sampling", seed: int) -> list[list[int]]:
        """For a teacher that provides `COMPLETIONS`: the ids of its answer to each row's `prompt`."""
        (inner,) = self.inner_teachers().values()
        return inner.completions(rows, sampling, seed)

    def train(self, training: bool) -> None:
        """Told whether the rows that follow are for training or for an evaluation."""
        self.training = training
        for each in self.inner_teachers().values():
            each.train(training)

    def expect(self, rows: Sequence[Row]) -> None:
        """Told a step's rows before any is scored. An error here ends every rank. It must make no collective call."""
        for each in self.inner_teachers().values():
            each.expect(rows)

    def score_ahead(self, needs: frozenset[str], batches: int) -> None:
        """Follows `expect` when just those rows will be scored, in so many `batches`. It may call the other ranks."""
        for each in self.inner_teachers().values():
            each.score_ahead(needs, batches)

    def after_update(self, student: nn.Module) -> None:
        for each in self.inner_teachers().values():
            each.after_update(student)

    def save(self, checkpoint: Path, write: bool) -> None:
        """For a teacher that changes during training. Only the ranks that `write` may touch the folder."""
        for folder, each in self.inner_teachers().items():
            each.save(checkpoint / folder, write)

    def load(self, checkpoint: Path) -> None:
        for folder, each in self.inner_teachers().items():
            each.load(checkpoint / folder)


class Term(Protocol):
    """One part of the loss."""

    @property
    def needs(self) -> frozenset[str]:
        """What it needs from the teacher."""

    @property
    def reads(self) -> frozenset[str]:
        """What it reads of the student: either `LOGITS` alone, or any of the rest."""

    def count(self, rows: Sequence[Row]) -> int:
        """How many things, such as targets, it averages over in these rows."""

    def __call__(self, student: Scores, teacher: Scores, packed: Packed, count: float) -> tuple[Tensor, Stats]:
        """Its weighted sum over the micro-batch divided by `count`, which is a rank's share of the step's count."""
