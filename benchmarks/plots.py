"""Draws the plot in docs/ from benchmarks/results/."""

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
            colours = [OURS if "gkd_plus" in case else OTHERS for case in found]
            axis.bar_label(
                axis.barh(list(found), [r[key] for r in found.values()], color=colours), fmt="{:,.0f}", padding=3
            )
            axis.set(title=f"{name.capitalize()}: {unit}", xticks=[], xmargin=0.15, frame_on=False)
            axis.invert_yaxis()
    figure.savefig(DOCS / "performance.png", dpi=90)


if __name__ == "__main__":
    performance()
