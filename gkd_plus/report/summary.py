"""What a run prints at its end."""

from ..core.terminal import printable, table
from .results import Run
from .verdict import verdict

_LONGEST = 400  # Characters of a sample.


def summary(run: Run) -> str:
    """One sample, and then the scores, so that they are the last thing on the screen."""
    if not run.columns:
        return printable(f"\n{_losses(run)}{run.description}")
    first = run.columns[0].rows[0]
    lines = ["", f"Prompt: {_short(first.get('question') or first['prompt'])}"]
    lines += [f"{column.role.capitalize()}: {_short(column.rows[0]['completion'])}" for column in run.columns]
    scores = run.table
    columns = {column.role: {name: row[i] for name, row in scores.items()} for i, column in enumerate(run.columns)}
    lines += [
        "",
        run.description,
        f"Means over {len(run.columns[0].rows):,} prompts, with 95% intervals:",
        table(columns),
    ]
    return printable("\n".join([*lines, *verdict(run)]))


def _short(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."


def _losses(run: Run) -> str:
    """The first and last evaluations of a run that drew no samples."""
    found = [entry for entry in run.history if "eval_runtime" in entry]
    if not found:
        return ""
    names = [
        name for name in found[-1] if name.startswith("eval_") and not name.endswith(("runtime", "second", "_time"))
    ]
    return table({f"step {e['step']}": {name: e.get(name) for name in names} for e in (found[0], found[-1])}) + "\n"
