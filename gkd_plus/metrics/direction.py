"""Which way a metric is better, by its name."""

import re

_LOWER_IS_BETTER = re.compile(
    r"(.*[_/])?(divergence|cross_entropy|repetition|perplexity|runtime|wer|cer|mse|mae|error(_rate)?)|.*loss"
)


def lower_is_better(metric: str | None) -> bool:
    return bool(_LOWER_IS_BETTER.fullmatch(metric or ""))
