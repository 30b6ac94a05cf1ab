import pytest

from gkd_plus.evaluation.text import answer_match, reference_scores, token_f1, valid_json


@pytest.mark.parametrize(
    ("prediction", "reference", "expected"),
    [
        ("66 + 52 = 118.", "118", 1),
        ("118 + 1 is 119", "118", 0),
        ("It is 1,118.0 dollars", "1118", 1),
        ("120-2", "-2", 0),
        ("It is -2", "-2", 1),
        ("\\boxed{7}, since 3 + 4", "3 + 4 = 7\n#### 7", 1),
        ("It is \u22122", "-2", 1),
        ("About .5", "0.5", 1),
        ("It ends.5", "0.5", 0),
        ("1/4", "3/4", 0),
        ("0.75", "3/4", 1),
        ("I cannot say", "118", 0),
        ("It is in New York.", "new york", 1),
        ("Yorkshire", "York", 0),
    ],
)
def test_answer_match(prediction, reference, expected):
    assert answer_match(prediction, reference) == expected


def test_a_plain_number_is_matched_without_being_asked_for():
    assert reference_scores("It is 118", "118")["answer_match"] == 1
    assert "answer_match" not in reference_scores("a cat", "2 cats")


@pytest.mark.parametrize(
    ("prediction", "reference", "expected"),
    [("The Broncos!", "broncos", 1), ("Denver Broncos won", "the Broncos", 0.5), ("x x", "x", 2 / 3), ("", "x", 0)],
)
def test_token_f1(prediction, reference, expected):
    assert token_f1(prediction, reference) == pytest.approx(expected)


def test_a_reference_that_is_only_an_article_still_counts():
    assert [token_f1(sample, "A") for sample in ("A", "", "the")] == [1, 0, 0]


def test_valid_json():
    assert all(map(valid_json, ['{"a": 1}', " [1] ", '```json\n{"a": 1}\n```']))
    assert not any(map(valid_json, ["118", '{"a": NaN}', '{"a": 1} Anything else?', "", "[" * 100_000]))
