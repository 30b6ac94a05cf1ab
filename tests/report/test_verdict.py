"""Labels, fields, differences between models, and what the page makes of them."""

import random

import pytest
from sklearn.metrics import confusion_matrix, f1_score

from gkd_plus.metrics.json_fields import field_names, field_scores
from gkd_plus.metrics.labels import confusion, labels_of
from gkd_plus.report.page import write_report
from gkd_plus.report.results import read_run
from gkd_plus.report.scores import difference
from gkd_plus.report.stored import write_samples
from gkd_plus.report.verdict import verdict


def scored_run(folder, references, **answers):
    for role, given in answers.items():
        rows = [
            {"prompt": f"ticket {i}", "completion": text, "reference": right}
            | {"scores": {"exact_match": float(text == right), "stop_rate": 1.0, "length": 2}}
            for i, (text, right) in enumerate(zip(given, references, strict=True))
        ]
        write_samples(folder, role, 0, rows)
    return read_run(folder)


def test_macro_f1_and_the_table_are_scikit_learns():
    labels = ["a+", "a-", "b", "c"]
    for seed in range(50):
        rng = random.Random(seed)
        references, answers = labels + rng.choices(labels, [9, 3, 1, 1], k=30), rng.choices([*labels, "hm"], k=34)
        found = confusion([f' "{text.upper()}". ' for text in answers], references)
        assert found.macro_f1 == pytest.approx(f1_score(references, answers, labels=labels, average="macro"))
        assert (found.counts == confusion_matrix(references, answers, labels=[*labels, "hm"])[:-1]).all()


@pytest.mark.parametrize("references", [list("abcde") + ["a"], ["a"] * 9, ["a" * 99, "b"] * 9, ["{}", "[1]"] * 9, []])
def test_other_answers_are_no_labels(references):
    assert not labels_of(references)


def test_each_field_of_the_reference_is_scored():
    reference = '{"city": "Oslo", "order": 7, "note": null}'
    found = field_scores('```json\n{"order": 7.0, "city": "oslo", "more": 1}\n```', reference)
    assert found == {"field.city": 0, "field.order": 1, "field.note": 0}
    assert not any(field_scores("Oslo", reference).values())
    assert not field_names([f'{{"key {n}": 1}}' for n in range(99)])


@pytest.mark.parametrize(("rows", "wins", "losses"), [(20, 0.1, 0.1), (30, 0.2, 0.02), (200, 0.05, 0.1)])
def test_the_interval_of_a_difference_holds_the_truth_95_times_in_100(rows, wins, losses):
    rng, outcomes = random.Random(0), [(1, 0), (0, 1), (1, 1)]
    found = [difference(rng.choices(outcomes, [wins, losses, 1 - wins - losses], k=rows)) for _ in range(1000)]
    assert 0.92 < sum(each.low <= wins - losses <= each.high for each in found) / 1000 < 0.99


def test_a_rare_label_that_the_student_misses_is_not_hidden_by_the_mean(tmp_path):
    references = ["billing"] * 191 + ["legal"] * 9
    student = ["billing"] * 197 + ["legal"] * 3
    said = verdict(scored_run(tmp_path, references, base=["?"] * 200, student=student, teacher=references))
    assert "above its base" in said[1] and "below the teacher: the difference is -0.03 (-0.06 to -0.00)" in said[2]
    assert said[3] == 'Its worst group is "legal" with 0.33 (0.12 to 0.65) on 9 rows.' and '"legal"' in said[4]
    page = write_report([tmp_path]).read_text()
    order = "Its worst group", "macro_f1", "By group", 'class="wrong">6<', "<b>legal</b>: 6 of 9", "<h2>Samples"
    assert list(map(page.index, order)) == sorted(map(page.index, order))


@pytest.mark.parametrize(("rows", "said"), [(10, "too few rows (10)"), (24, "too few rows (24)"), (400, "level with")])
def test_equal_scores_mean_equal_models_only_on_enough_rows(tmp_path, rows, said):
    references = list(map(str, range(rows)))
    assert said in verdict(scored_run(tmp_path, references, base=references, student=references))[1]


def test_the_page_does_not_grow_with_the_rows(tmp_path):
    sizes = []
    for rows in (2_000, 10_000):
        references = [f"label {n % 40}" for n in range(rows)]
        scored_run(tmp_path / str(rows), references, base=["?"] * rows, student=["label 1"] * rows)
        sizes.append(write_report([tmp_path / str(rows)]).stat().st_size)
    assert sizes[1] < 1.05 * sizes[0] < 500_000


def test_a_clear_difference_shows_on_few_rows(tmp_path):
    references = list(map(str, range(11)))
    student = references[:7] + ["?"] * 4
    assert "above its base" in verdict(scored_run(tmp_path, references, base=["?"] * 11, student=student))[1]


def test_the_worst_group_of_an_error_rate_is_the_highest(tmp_path):
    rows = [{"prompt": str(n), "completion": "a", "reference": "", "group": "ab"[n % 2]} for n in range(20)]
    write_samples(tmp_path, "student", 0, [row | {"scores": {"wer": n % 2 * 0.9}} for n, row in enumerate(rows)])
    assert verdict(read_run(tmp_path))[0].startswith('Its worst group is "b"')
    page = write_report([tmp_path]).read_text()
    assert "<b>b</b>: 10 of 10" in page and "<b>a</b>" not in page
