"""Answers that come from a closed set of labels."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .text import plain_label, without_reasoning

MACRO_F1, NO_LABEL = "macro_f1", "(other)"
_MOST_LABELS, _LONGEST = 100, 60


def labels_of(references: Sequence[str]) -> dict[str, str]:
    """Each label's first spelling, by its plain form. It is empty unless the references are few and repeat."""
    labels = {plain_label(text): " ".join(without_reasoning(text).split()) for text in reversed(references)}
    is_closed = 2 <= len(labels) <= min(_MOST_LABELS, len(references) // 2)
    are_labels = all(0 < len(plain) <= _LONGEST and not plain.startswith(("{", "[")) for plain in labels)
    return dict(sorted(labels.items())) if is_closed and are_labels else {}


@dataclass(frozen=True)
class Confusion:
    labels: list[str]
    counts: np.ndarray  # `[right label, given label]`. One more column counts the answers that are no label.
    of_rows: list[str]  # The right label of each row.

    @property
    def macro_f1(self) -> float:
        return _macro_f1(self.counts)

    def macro_f1_interval(self) -> tuple[float, float]:
        """The middle 95% of 1,000 draws of as many rows."""
        total, draw = self.counts.sum(), np.random.default_rng(0).multinomial
        shares = self.counts.ravel() / total
        drawn = [_macro_f1(draw(total, shares).reshape(self.counts.shape)) for _ in range(1000)]
        low, high = np.quantile(drawn, [0.025, 0.975])
        return float(low), float(high)


def _macro_f1(counts: np.ndarray) -> float:
    """Over the labels that some row has."""
    right, wanted, given = counts.diagonal(), counts.sum(1), counts.sum(0)[:-1]
    return float(np.mean(2 * right[wanted > 0] / (wanted + given)[wanted > 0]))


def confusion(answers: Sequence[str], references: Sequence[str]) -> Confusion | None:
    """None unless the references are a closed set of labels."""
    if not (labels := labels_of(references)):
        return None
    places, counts = {plain: place for place, plain in enumerate(labels)}, np.zeros((len(labels), len(labels) + 1), int)
    for (right, given), count in Counter(
        zip(map(plain_label, references), map(plain_label, answers), strict=True)
    ).items():
        counts[places[right], places.get(given, -1)] += count
    return Confusion(list(labels.values()), counts, [labels[plain_label(text)] for text in references])
