"""One line for each model on the way to the shipped file: the stages' students, and the exports."""

from .results import Column, Run
from .stored import Stored

_MEASURES = {
    "same_answers": ("same answers", "{:.2f}"),
    "same_tokens": ("same tokens", "{:.3f}"),
    "parameters": ("parameters", "{:,}"),
    "mib": ("MiB", "{:,.1f}"),
    "bits_a_weight": ("bits a weight", "{:.2f}"),
    "tokens_a_second": ("tokens a second", "{:,.0f}"),
    "runtime": ("runtime", "{}"),
}


def steps_table(run: Run) -> dict[str, dict[str, str]]:
    """By column, and then by line."""
    columns: dict[str, dict[str, str]] = {}
    for name, step in run.steps_taken.items():
        scores = {metric: Column(name, None, step["rows"]).score(metric) for metric in run.task_metrics}
        facts: Stored = step | {"mib": step["bytes"] / 2**20}
        cells = {metric: str(score) for metric, score in scores.items() if score}
        cells |= {title: form.format(facts[key]) for key, (title, form) in _MEASURES.items() if key in facts}
        for title, cell in cells.items():
            columns.setdefault(title, dict.fromkeys(run.steps_taken, ""))[name] = cell
    order = [*run.task_metrics, *(title for title, _ in _MEASURES.values())]
    return {title: columns[title] for title in order if title in columns}
