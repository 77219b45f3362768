"""Scores replies by the number that they give."""

import re
from fractions import Fraction

from nibbleflow.evaluate.problem import Problem
from nibbleflow.evaluate.replies import boxes, final_part
from nibbleflow.evaluate.scorers.interface import Scorer
from nibbleflow.evaluate.scorers.numerals import NUMBER, SYMBOL, only_number, plain_text, value_of

MARKER = "####"
# Like "#### Step 1", it is Markdown and no marker.
_NUMBERED_HEADING = re.compile(r"#### ?\d\d?(?:[.):]|st|nd|rd|th)(?= +\S.*\n\s*\S)")
# After a number, this shows that it only begins an expression, a list or a time.
_CONTINUATION = re.compile(
    rf" ?(?:[-+*/x\u00d7\u00f7]|\\times|\\cdot|\\div) ?[\d(]|[,:]\d| ?(?:{SYMBOL.pattern})"
)
# "1,5" or "1.234,5" may have a decimal comma. Guessing would score against the wrong number.
_DECIMAL_COMMA = re.compile(r"(?<![\d,])0,\d|\.\d+[.,]\d")
_CHANGES_VALUE = re.compile(
    r"[^\W\d]|[!-]| ?(?:[kKMB]|bn|hundred|thousand|[mb]illion|trillion|lakh|crore|dozen)s?\b"
)


class NumberScorer(Scorer):
    """Compares the number in a reply with the gold one, exactly."""

    name = "number"
    instruction = "\n\nWork it out step by step, and end with the final number in \\boxed{}."
    has_question_frame = True

    def read_gold(self, problem: Problem) -> Fraction | None:
        if problem.choices:
            raise problem.refusal("has choices, but the questions are scored as numbers.")
        answer = gold_answer(problem.solution.strip())
        if answer is None:
            raise problem.refusal(
                "the answer must be one number such as 1,234.5, or end in `#### NUMBER`; "
                f"it is {problem.solution[-60:]!r}."
            )
        return answer

    def read_reply(self, problem: Problem, reply: str) -> Fraction | None:
        return extract_answer(reply)


class SglangScorer(NumberScorer):
    """Reads numbers as SGLang's benchmark does, flaws and all."""

    def read_gold(self, problem: Problem) -> Fraction | None:
        super().read_gold(problem)
        return self.read_reply(problem, problem.solution)

    def read_reply(self, problem: Problem, reply: str) -> Fraction | None:
        """Take the last run of digits, if Python would take it as a literal: no sign, no decimals, no 05."""
        numbers = re.findall(r"\d+", reply.replace(",", ""))
        if not numbers:
            return None
        last = numbers[-1]
        return Fraction(int(last)) if re.fullmatch(r"0{1,4300}|[1-9][0-9]{0,4299}", last) else None


def extract_answer(reply: str) -> Fraction | None:
    """Return the number after `####`, else the last boxed one, else the last one.

    If that place holds an expression, such as a root, the reply gives no number.
    """
    text = final_part(reply)
    if text is None:
        return None
    text = _NUMBERED_HEADING.sub("", plain_text(text))
    if line := _marked_line(text):
        number = _leading_number(line)
    elif box := _last_box(text):
        number = only_number(box)
    else:
        number = _last_number(text)
    return value_of(number) if number else None


def gold_answer(solution: str) -> Fraction | None:
    """Return the number in a data set's answer, or None if it is not certain.

    This is stricter than for a model: the text must mark its result, or be nothing but the number.
    """
    text = _NUMBERED_HEADING.sub("", plain_text(solution))
    if MARKER in text:
        result = text.rpartition(MARKER)[2].lstrip(" :\n").partition("\n")[0]
        result = _last_box(result) or result
    elif box := _last_box(text):
        result = box
    else:
        # A spreadsheet's (3) and 3- are negative, and its #DIV/0! is no number.
        result = text.strip().removesuffix(".")
        if not NUMBER.fullmatch(result):
            return None
    number = only_number(result)
    if not number or _DECIMAL_COMMA.search(result):
        return None
    has_plain_start = re.fullmatch(r"[\s+~¥₹]*", number.string[: number.start()])
    if not has_plain_start or _CHANGES_VALUE.match(number.string, number.end()):
        return None
    return value_of(number)


def _marked_line(text: str) -> str | None:
    """Find the first line that follows a marker and begins with a number."""
    lines = (part.lstrip(" :#\n").partition("\n")[0] for part in text.split(MARKER)[1:])
    return next((line for line in lines if NUMBER.match(line)), None)


def _leading_number(line: str) -> re.Match[str] | None:
    """Find the number that begins a line, or the result if that number begins a sum."""
    number = NUMBER.match(line)
    if number and _CONTINUATION.match(line, number.end()):
        return only_number(line)
    return number


def _last_box(text: str) -> str | None:
    """Find the last box that holds a digit."""
    return next((box for box in reversed(boxes(text)) if re.search(r"\d", box)), None)


def _last_number(text: str) -> re.Match[str] | None:
    """Find the last number, unless it is written together with a root, a constant or the like."""
    for word in reversed(text.split()):
        if re.search(r"\d", word):
            return None if SYMBOL.search(NUMBER.sub("", word)) else list(NUMBER.finditer(text))[-1]
    return None
