"""What earlier releases stored must open whole."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from gkd_plus.cli.main import run


@pytest.fixture(autouse=True, params=sorted(Path(__file__).parent.glob("v*")), ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))


def history(folder):
    return json.loads(Path(folder, "trainer_state.json").read_text())["log_history"]


def test_a_cache_gives_the_live_teachers_loss():
    run(["gkd", "--config", "cached.yaml"])
    run(["gkd", "--config", "cached.yaml", "--teacher_cache_dir=", "--output_dir=live"])
    assert history("cached")[0]["loss"] == pytest.approx(history("live")[0]["loss"], rel=1e-4)


def test_a_checkpoint_resumes_with_its_projections_and_layer_map():
    run(["gkd", "--config", "run.yaml", "--resume_from_checkpoint=run/checkpoint-1", "--output_dir=resumed"])
    for name in ("adapter_model", "gkd_plus_projections"):
        files = (load_file(f"{folder}/checkpoint-2/{name}.safetensors") for folder in ("resumed", "run"))
        assert_close(*files, rtol=1e-3, atol=1e-4)


def test_the_report_reads_the_samples():
    run(["report", "run"])
    page = Path("run/report.html").read_text()
    assert "Step 0" in page and "Step 2" in page
