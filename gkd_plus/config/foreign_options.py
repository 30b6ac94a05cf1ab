"""Where the options of other trainers lead. It needs no heavy import."""

from collections.abc import Iterable

_OF_GOLD = ("use_uld_loss", "use_extended_uld", "uld_", "xtoken_", "teacher_tokenizer_name_or_path")


def gold_hint(names: Iterable[str]) -> str:
    """Empty unless one of the names is an option of GOLD's for a second tokenizer."""
    found = [name for name in names if name.startswith(_OF_GOLD)]
    if not found:
        return ""
    return (
        f"`{found[0]}` is an option of TRL's GOLDTrainer. To distil across tokenizers, drop GOLD's options and give "
        "GKDTrainer `align_tokenizers: true`. See docs/guides/tokenizers.md."
    )
