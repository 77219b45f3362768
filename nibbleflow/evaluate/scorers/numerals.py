"""Reads numbers as people and models write them, in plain text, Markdown or LaTeX."""

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

MAX_DIGITS = 100  # beyond this a model is only repeating itself
_INTEGER = r"""
    [1-9]\d{0,2} (?: (?:,\d{3})+ | (?:\ \d{3})+ | (?:'\d{3})+ ) (?!\d)
    | [1-9]\d? (?:,\d\d){1,9} ,\d{3} (?!\d)  # as in India
    | \d+
"""
NUMBER = re.compile(
    rf"""
    # After a word or a number, a hyphen is a dash or a subtraction. Chinese and Japanese have no spaces.
    (?P<sign> (?: (?<![\w)]) | (?<=[\u3040-\u9fff]) ) - )?
    (?P<digits> 0,\d+ | (?:{_INTEGER}) (?:\.\d+)? | (?<![\w.]) \.\d+ )
    (?:
        \ (?P<numerator>\d+) / (?P<denominator>[1-9]\d*) (?![\d/]|\.\d)
        | / (?P<divisor> [1-9]\d*(?:\.\d+)? | 0\.0*[1-9]\d* )
        | [eE] (?P<exponent>[-+]?\d\d?) (?!\w)
        | \^ (?P<power>-?\d\d?) (?!\.?\d)
    )?
    """,
    re.VERBOSE,
)
# Beside one of these, digits are part of an expression and not its value.
SYMBOL = re.compile(r"\\(?:sqrt|pi|[dt]?frac|binom|sin|cos|tan|log|ln|infty|pm|overline)(?![a-z])|[√π±∞^]")
_DECIMAL = r"\d+(?:\.\d+)?"
_SUPERSCRIPTS = "\u2070\u00b9\u00b2\u00b3\u2074-\u2079\u207b"


def _spelt_out(match: re.Match[str]) -> str:
    return unicodedata.normalize("NFKC", match[0]).replace("\u2044", "/").replace("\u2212", "-")


_REWRITES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"[\u2212\u2010-\u2013\ufe63\uff0d]", "-"),
    (r"(?<=\d)(?=\\(?:text|mathrm|mbox)\{[^\W\d])", " "),
    (r"\\(?:text(?:bf|rm|it)?|math(?:bf|rm)|mbox)\{([^{}]*)\}", r"\1"),
    (r"(?<=\d)(?:\\[,;: ]| )?(?=\\[dt]?frac|[¼-¾\u2150-\u215e])", " "),  # a mixed number
    (rf"\\[dt]?frac\{{(-?{_DECIMAL})\}}\{{({_DECIMAL})\}}", r"\1/\2"),
    (r"\\[dt]?frac(\d)(\d)", r"\1/\2"),
    (r"[¼-¾\u2150-\u215e\u2044]", _spelt_out),
    (rf"(?<=\d)[{_SUPERSCRIPTS}]+", lambda match: f"^{_spelt_out(match)}"),
    (r"\^\{(-?\d+)\}", r"^\1"),
    (r"(?<=\d) ?(?:\\times|\\cdot|[x*\u00d7\u00b7]) ?10\^(?=-?\d)", "e"),
    (r"\^\\circ|\^\{(?:\\circ|st|nd|rd|th)\}", " "),
    (r"(?<=[^\W\d])(?:\^-?\d|_\d+|_\{\d+\})|(?:(?<=\d[ ]m)|(?<=[ \d][ckm]m)|(?<=[ \d]ft))[23]\b", ""),  # m^2
    (r"\{,\}", ","),
    (r"(?<=\d)(?:\\[,;: ]|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))", ","),
    (r"\\[,;:! ]|\*\*(?!\d)|(?<!\d)\*\*|\\?\$|[€£]", ""),
]


def plain_text(text: str) -> str:
    """Rewrite a text so that `NUMBER` finds its numbers, and no digit of a unit or a subscript."""
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return text


def value_of(match: re.Match[str]) -> Fraction | None:
    """Return the value of a match of `NUMBER`, or None if it is too long or has none."""
    if len(match[0]) > MAX_DIGITS:
        return None
    digits = match["digits"].replace(",", ".") if match["digits"].startswith("0,") else match["digits"]
    value = Fraction(Decimal(re.sub("[, ']", "", digits)))
    if match["numerator"]:
        value += Fraction(int(match["numerator"]), int(match["denominator"]))
    elif match["divisor"]:
        value /= Fraction(Decimal(match["divisor"]))
    elif match["exponent"]:
        value *= Fraction(10) ** int(match["exponent"])
    elif match["power"]:
        power = int(match["power"])
        if (not value and power < 0) or len(digits) * abs(power) > 2 * MAX_DIGITS:
            return None
        value **= power
    return -value if match["sign"] else value


def only_number(text: str) -> re.Match[str] | None:
    """Find the number of a plain text that states just one, perhaps with a unit or after an equals sign."""
    result = re.split(r"=|≈|\\approx", text)[-1]
    numbers = list(NUMBER.finditer(result))
    if len(numbers) != 1 or SYMBOL.search(NUMBER.sub("", result)):
        return None
    return numbers[0]
