"""Finds the number that an answer gives."""

import re
from decimal import Decimal
from fractions import Fraction

NEXT_QUESTION = "\nQuestion:"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"[\u2212\u2010-\u2013\ufe63\uff0d]", "-"),
        (r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2"),
        (r"\\(?:text(?:bf|rm)?|math(?:bf|rm))\{([^{}]*)\}", r"\1"),
        (r"\{,\}", ","),
        (r"(?<=\d)(?:\\[,;: ]|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))", ","),
        (r"\\[,;:! ]|\*\*(?!\d)|(?<!\d)\*\*|\\?\$|[€£]", ""),
    )
]
# A hyphen after a word or a number is a dash or a subtraction, not a sign.
_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:/[1-9]\d*)?"
)
_NUMBERED_HEADING = re.compile(r"#### ?\d\d?[.)](?= +[^\W\d].*\n\s*\S)")
_EXPONENT = re.compile(r"-?\d(?:\.\d{1,20})?[eE][-+]?\d\d?")
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
MAX_DIGITS = 100  # beyond this a model is only repeating itself


def extract_answer(text: str) -> Fraction | None:
    """Return the first number after `####`, else the last boxed number, else the last number."""
    text = text.rpartition("</think>")[2]
    if "<think>" in text:
        return None
    text = _strip_formatting(text.partition(NEXT_QUESTION)[0])
    text = _NUMBERED_HEADING.sub("", text)  # like "#### Step 1", it is Markdown and not the marker
    number = _marked_number(text) or _boxed_number(text) or _last_number(text)
    if number is None or len(number) > MAX_DIGITS:
        return None
    numerator, _, denominator = number.replace(",", "").partition("/")
    return Fraction(Decimal(numerator)) / int(denominator or 1)


def gold_answer(text: str) -> Fraction | None:
    """Return the number in a data set's answer, or None if it is not certain.

    This is stricter than for a model: the text must mark its result, or be nothing but the number.
    """
    if "####" in text or "\\boxed" in text:
        result = text.rpartition("####")[2]
        # "1,5" or "1.234,5" may be a decimal comma; guessing would score against the wrong number.
        if re.search(r"\d,(?!\d{3}(?!\d))\d|\.\d+[.,]\d", result):
            return None
        return extract_answer(f"####{result}" if "####" in text else text)
    if _EXPONENT.fullmatch(text):
        return Fraction(Decimal(text))
    # A spreadsheet's (3) and 3- are negative, and its #DIV/0! is no number: none may be read as its digits.
    bare_text = _strip_formatting(text).removesuffix(".").strip()
    return extract_answer(text) if _NUMBER.fullmatch(bare_text) else None


def _marked_number(text: str) -> str | None:
    """Find the first number that directly follows a `####`."""
    for part in text.split("####")[1:]:
        if match := _NUMBER.match(part.lstrip(" :#\n")):
            return match[0]
    return None


def _boxed_number(text: str) -> str | None:
    """Find the last number in the last box that has one."""
    for box in reversed(_BOXED.findall(text)):
        if number := _last_number(box):
            return number
    return None


def _last_number(text: str) -> str | None:
    numbers = _NUMBER.findall(text)
    return numbers[-1] if numbers else None


def _strip_formatting(text: str) -> str:
    """Remove LaTeX, Markdown and currency signs, and normalize minus signs and digit separators."""
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text
