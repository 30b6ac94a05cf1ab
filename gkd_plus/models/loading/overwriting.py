"""Keeps a run from saving over a model that it has read."""

import re
from pathlib import Path


def refuse_to_overwrite_teacher(output_dir: str, *names: str) -> None:
    """`names` are the teacher's, and its base model's if it is an adapter."""
    for name in names:
        if name and Path(name).is_dir() and Path(output_dir).is_dir() and Path(name).samefile(output_dir):
            raise ValueError(
                f"`output_dir` is the teacher's folder {name}, which saving would overwrite. Choose another."
            )


def refuse_to_overwrite_base(output_dir: str, base: str) -> None:
    """An adapter only names its base, so that must stay as it is."""
    folder, path = Path(output_dir).resolve(), Path(base).resolve()
    is_the_runs = path == folder or (path.parent == folder and re.fullmatch(r"merged|checkpoint-\d+", path.name))
    if base and is_the_runs:
        raise ValueError(
            f"The adapter's base {base} lies in `output_dir`, where this run would replace it. Choose another "
            "`output_dir`."
        )
