import pytest

from gkd_plus.metrics.text import COMPARISONS, answer_match, token_f1, valid_json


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
        ("Gemini 11", "Apollo 11", 0),
        ("It was Apollo 11.", "Apollo 11", 1),
        ("72", "Sum 72\n#### 72", 1),
        ("18", "18 Dollars", 1),
        ("CO2", "H2O", 0),
        ("9 March 1776", "4 July 1776", 0),
        ("12", "About 12 apples", 1),
        ("7", "The answer is 7.", 1),
        ("答案是-5。", "-5", 1),
        ("答案是１２", "12", 1),
        ("उत्तर ४२ है", "42", 1),
        ("Es sind 2,5", "3,5", 0),
        ("Es sind 3,5", "3.5", 1),
        ("1,00,000", "100000", 1),
        ("1,2,3", "3", 1),
        ("首都是北京。", "北京", 1),
        ("首都是南京。", "北京", 0),
        ("The answer is A.", "A", 1),
        ("It is a B", "A", 0),
        ("A good choice would be C", "C", 1),
        ("I think it is (B)", "B", 1),
        ("A or B", "A", 0),
        ("B. A is too small", "(B)", 1),
        ("答案是D", "D", 1),
        (r"\boxed{\frac{7}{2}}", r"\boxed{\frac{1}{2}}", 0),
        (r"so \boxed{0.5}", r"\boxed{\dfrac{1}{2}}", 1),
        (r"\boxed{-\frac12}", "-0.5", 1),
        (r"\boxed{3\sqrt{2}}", r"\boxed{\sqrt{2}}", 0),
        (r"It is \boxed{ x + 1 }", r"\boxed{x+1}", 1),
    ],
)
def test_answer_match(prediction, reference, expected):
    assert answer_match(prediction, reference) == expected


SCRIPTS = [  # A text, one that is nearly the same, and one that differs only in a few letters or marks.
    ("中国的首都是北京", "中国的首都是北京市", "我不知道"),
    ("東京タワーです", "東京タワーですよ", "わかりません"),
    ("กรุงเทพมหานคร", "กรุงเทพมหานครครับ", "ไม่รู้"),
    ("काम करो", "काम करो।", "कम कर"),
    ("مَدْرَسَة كبيرة", "مَدْرَسَة كبيرة!", "مُدَرِّسَة صغيرة"),
    ("Große Straße", "GROSSE STRASSE", "Größe Sträße"),
    ("café noir", "cafe\u0301 noir", "cafe soir"),
    ("👍", "👍", "👎"),
]


@pytest.mark.parametrize("name", ["token_f1", "rouge1", "rouge2", "rougeL"])
@pytest.mark.parametrize(("text", "near", "other"), SCRIPTS)
def test_every_script_is_scored(name, text, near, other):
    score = COMPARISONS[name]
    assert score(text, text) == 1 and score(near, text) > 0.8 and score(other, text) < 0.2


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
