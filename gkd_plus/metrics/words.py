"""The words and numbers of a text, in any script."""

import unicodedata

import regex

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\u30fc"
# A script that has no spaces gives a word for each letter. Vowel signs and accents belong to their letter.
_WORD = regex.compile(
    rf"[[{_UNSPACED}]&&\p{{L}}]\p{{M}}*|[[\p{{L}}--[{_UNSPACED}]]\p{{N}}][[\p{{L}}--[{_UNSPACED}]]\p{{N}}\p{{M}}]*",
    regex.V1,
)
_INSIDE_A_WORD = regex.compile(r"(?<=[\p{L}\p{N}])['\u2019.\-_](?=\p{L})|(?<=\d),(?=\d{3})|\p{Cf}")

_SIGN = rf"(?:(?<![[\w)]--[{_UNSPACED}]])-)?"  # The dash of "48-52" is none.
_GROUPED = r"\d{1,3}(?:,\d{2})*(?:,\d{3})+(?!\d)"
_DECIMAL_COMMA = r"(?<!\d,)\d+,\d+(?!,?\d)"
NUMBER = rf"{_SIGN}(?:{_GROUPED}(?:\.\d+)?|{_DECIMAL_COMMA}|\d+(?:\.\d+|/[1-9]\d*)?|(?<![\w.])\.\d+)"
_FRACTION = regex.compile(r"\\[dt]?frac\s*(?:\{\s*(-?[\d.]+)\s*\}|(\d))\s*(?:\{\s*(\d+)\s*\}|(\d))")
_SIGNS = str.maketrans({"\u2212": "-", "\u2044": "/", "\u066b": ".", "\u066c": ","})


def words(text: str) -> list[str]:
    """In lower case, and without punctuation."""
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def content_words(text: str) -> list[str]:
    """As SQuAD compares answers: punctuation does not split a word, and English articles do not count."""
    return [word for word in words(_INSIDE_A_WORD.sub("", text)) if word not in ("a", "an", "the")]


def with_plain_numbers(text: str) -> str:
    """Such as 1/2 for LaTeX's fraction, and the usual digits for those of full width."""
    text = unicodedata.normalize("NFKC", text).translate(_SIGNS).replace("{,}", ",").replace("\\$", "$")
    return _FRACTION.sub(lambda found: f"{found[1] or found[2]}/{found[3] or found[4]}", text)


def value_of(number: str) -> float:
    """Of a match of `NUMBER`."""
    is_grouped = regex.fullmatch(rf"-?{_GROUPED}(?:\.\d+)?", number)
    numerator, _, denominator = number.replace(",", "" if is_grouped else ".").partition("/")
    return float(numerator) / float(denominator or 1)
