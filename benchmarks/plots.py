"""Draws the plots in docs/images/ from benchmarks/results/."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from harness import RESULTS

DOCS, OURS, OTHERS = Path(__file__).parents[1] / "docs/images", "#2563c9", "#9aa1ad"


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


def study() -> None:
    """For each generated task, the mean over the seeds of each method's score against time."""
    runs = [
        run for run in map(json.loads, (RESULTS / "study.jsonl").read_text().splitlines()) if run["split"] == "test"
    ]
    colours = {"cold-start": OURS, "cached": "#3b9b62", "fine-tuning": "#d9822b", "on-policy": "#9333b8", "trl": OTHERS}
    figure, axes = plt.subplots(1, 3, figsize=(11, 3.6), layout="constrained", sharey=True)
    for axis, task in zip(axes, ("chain", "shuffle", "sort"), strict=True):
        for method, colour in (colours | {"reward-threshold": "#b42318", "teacher": "black"}).items():
            if curves := [run["curve"] for run in runs if (run["task"], run["method"]) == (task, method)]:
                seconds, scores = np.mean(curves, axis=0).T
                if method == "teacher":
                    axis.axhline(scores[0], color=colour, linestyle=":", label=method)
                else:
                    axis.plot(seconds, scores, ".-", color=colour, label=method)
        axis.set(title=task, xlabel="Seconds", xlim=(0, 21), ylim=(0, 1.03))
    axes[0].set_ylabel("Score")
    figure.legend(*axes[2].get_legend_handles_labels(), frameon=False, ncols=7, loc="outside upper center")
    figure.savefig(DOCS / "results.png", dpi=90)


if __name__ == "__main__":
    performance()
    study()
