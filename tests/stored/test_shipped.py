"""`shipped_v1` holds the records of a tiny run with the stages `shrink`, `gkd` and `export`."""

from pathlib import Path

from gkd_plus.cli.main import run
from gkd_plus.cli.recipes.stages import FILE
from gkd_plus.core.formats import read_versioned

STORED = Path(__file__).parent / "shipped_v1"


def test_the_report_reads_the_steps_and_the_costs(tmp_path):
    run(["report", str(STORED), "--output", str(tmp_path / "page.html")])
    page = (tmp_path / "page.html").read_text()
    assert all(text in page for text in ("stage 1 (shrink)", "out-q4_0.gguf", "8.41", "3.22 million parameters"))
    assert read_versioned(STORED / FILE)["finished"]
