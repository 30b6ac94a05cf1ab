"""Draws the plots in docs/ from benchmarks/results/."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
from harness import RESULTS

DOCS, OURS, OTHERS = Path(__file__).parents[1] / "docs", "#2563c9", "#9aa1ad"


def results(name: str) -> dict:
    return json.loads((RESULTS / f"{name}.json").read_text())["results"]


def performance() -> None:
    figure, axes = plt.subplots(2, 2, figsize=(10, 5), layout="constrained")
    for row, (name, memory) in zip(axes, (("loss", "extra_mib"), ("step", "peak_mib")), strict=True):
        found = {case: result for case, result in results(name).items() if "10x" not in case}
        for axis, key, unit in zip(row, ("seconds", memory), ("seconds", f"{memory.split('_')[0]} MiB"), strict=True):
            values = {case: result[key] for case, result in found.items() if key in result}
            colours = [OURS if "gkd_plus" in case else OTHERS for case in values]
            axis.bar_label(axis.barh(list(values), list(values.values()), color=colours), fmt="{:,.0f}", padding=3)
            axis.set(title=f"{name.capitalize()}: {unit}", xticks=[], xmargin=0.15, frame_on=False)
            axis.invert_yaxis()
    figure.savefig(DOCS / "performance.png", dpi=90)


def quality() -> None:
    """One line for each seed of the four main methods on the sums."""
    runs = [run for run in json.loads((RESULTS / "quality/sums.json").read_text()) if run["split"] == "test"]
    base, teacher = (next(run["curve"][0]["score"] for run in runs if run["method"] == m) for m in ("base", "teacher"))
    figure, axis = plt.subplots(figsize=(8, 4), layout="constrained")
    colours = {"on-policy": OURS, "trl-on-policy": OTHERS, "sequence-kd": "#d9822b", "supervised-kd": "#3b9b62"}
    for method, colour in colours.items():
        for index, curve in enumerate(run["curve"] for run in runs if run["method"] == method):
            seconds, scores = [0, *(p["seconds"] for p in curve)], [base, *(p["score"] for p in curve)]
            axis.plot(seconds, scores, ".-", color=colour, label=None if index else method)
    axis.axhline(teacher, color="black", linestyle=":", label="teacher")
    axis.set(xlabel="Seconds of training", ylabel="Right answers", ylim=(0, 1))
    axis.legend(frameon=False, ncols=5, loc="upper center")
    figure.savefig(DOCS / "results.png", dpi=90)


if __name__ == "__main__":
    performance()
    quality()
