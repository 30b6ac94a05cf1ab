import json
import re

import pytest

from gkd_plus.output.folder import RunFolder
from gkd_plus.report.card import write_cards
from gkd_plus.report.collapse import CollapseWatch
from gkd_plus.report.page import write_report
from gkd_plus.report.results import read_run
from gkd_plus.report.scores import score_of
from gkd_plus.report.stored import write_models, write_samples
from gkd_plus.report.summary import summary


def stored_run(folder, right, prompt="sum", saved_step=4):
    """A run over ten prompts. `right` has the right answers at steps 0, 2 and 4, and then the teacher's."""
    folder.mkdir()
    for (name, step), count in zip([("eval", 0), ("eval", 2), ("eval", 4), ("teacher", 0)], right, strict=True):
        scores = [{"answer_match": float(i < count), "stop_rate": 1.0, "length": 3} for i in range(10)]
        rows = [{"prompt": f"{prompt} {i}", "completion": "<b>7", "reference": "118"} for i in range(10)]
        write_samples(folder, name, step, [row | {"scores": each} for row, each in zip(rows, scores, strict=True)])
    write_models(folder, {"student": "small", "teacher": "<big>", "saved_step": saved_step, "metrics": []})
    history = [{"step": step, "loss": 1 / step} for step in (1, 2, 3, 4)]
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    return folder


def test_intervals():
    assert str(score_of([1] * 60 + [0] * 40)) == "0.60 (0.50 to 0.69)"  # Wilson's.
    assert str(score_of([0] * 100)) == "0.00 (0.00 to 0.04)"
    score = score_of([2.0, 4.0, 6.0])
    assert score.high - score.mean == pytest.approx(1.96 * 2 / 3**0.5)


@pytest.mark.parametrize(("saved_step", "verdict"), [(4, "to 0.40, which closes 50%"), (2, "to 0.90, past")])
def test_the_student_is_the_one_that_was_saved(tmp_path, saved_step, verdict):
    text = summary(read_run(stored_run(tmp_path / "run", (0, 9, 4, 8), saved_step=saved_step)))
    assert verdict in text and f"small, distilled from <big>. The saved model is from step {saved_step}" in text


def test_the_page_leads_with_scores_then_samples_then_curves(tmp_path):
    page = write_report([stored_run(tmp_path / "run", (0, 9, 2, 8))]).read_text()
    places = [page.index(text) for text in ("&lt;big&gt;", "0.06 to 0.51", "Reference", "✓ right", "<h2>Curves")]
    assert places == sorted(places) and "✗ wrong" in page and "<b>7" not in page


def test_several_runs_are_compared(tmp_path):
    runs = [stored_run(tmp_path / name, (0, 1, right, 8)) for name, right in (("first", 3), ("second", 7))]
    page = write_report(runs, tmp_path / "both.html").read_text()
    assert re.search(r"first</th>.*0\.30.*second</th>.*0\.70", page) and "different prompts" not in page
    runs.append(stored_run(tmp_path / "third", (0, 1, 2, 8), prompt="other"))
    assert "different prompts" in write_report(runs, tmp_path / "all.html").read_text()


@pytest.mark.parametrize(
    ("name", "values", "count"),
    [
        ("eval_sample_stop_rate", [0.0, 0.9, 0.3, 0.1], 1),
        ("eval_sample_repetition", [0.1, 0.6], 1),
        ("eval_sample_length", [20, 12, 64], 1),
        ("sample_stop_rate", [1, 1, 1, 1, 0, 0, 0], 1),
        ("sample_stop_rate", [1, 1, 1, 1, 0.1, 1, 1], 0),
        ("eval_sample_stop_rate", [0.0, 0.5, 0.4, 1.0], 0),
        ("eval_sample_length", [3, 9], 0),
    ],
)
def test_a_collapse_is_reported_once(name, values, count):
    watch = CollapseWatch()
    warnings = [warning for step, value in enumerate(values) for warning in watch.observe(step, {name: value})]
    assert len(warnings) == count and all("lower `learning_rate`" in warning for warning in warnings)


def test_runs_with_the_same_prompts_in_another_order_are_compared(tmp_path):
    runs = [stored_run(tmp_path / name, (0, 9, 2, 8)) for name in "ab"]
    for path in runs[1].glob("samples/*.json"):
        stored = json.loads(path.read_text())
        path.write_text(json.dumps(stored | {"rows": stored["rows"][::-1]}))
    assert "different prompts" not in write_report(runs, tmp_path / "both.html").read_text()


def test_a_stop_while_the_card_is_written_leaves_the_old_one(tmp_path, monkeypatch):
    def half_written(path, data):
        path.write_text("")
        raise KeyboardInterrupt

    folder = stored_run(tmp_path / "run", (0, 9, 2, 8))
    write_cards(RunFolder(folder), read_run(folder), {})
    whole = (folder / "README.md").read_text()
    monkeypatch.setattr("pathlib.Path.write_bytes", half_written)
    with pytest.raises(KeyboardInterrupt):
        write_cards(RunFolder(folder), read_run(folder), {})
    assert "gkd_plus" in whole and (folder / "README.md").read_text() == whole
