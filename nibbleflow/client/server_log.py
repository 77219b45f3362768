"""Keeps what explains a server's failure, out of a log that may end in pages of shutdown messages."""

import re
from collections import deque

LAST_LINES_KEPT = 20
ERRORS_KEPT = 6
LINES_PER_ERROR = 4
MAX_LINE_LENGTH = 600
COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# vLLM's "(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:6] ", torch's "[rank0]: ", SGLang's "[TIME TP0] ".
PREFIX = re.compile(r"(\(\w[^()]* pid=\d+\) ?)*(ERROR [\d-]+ [\d:]+ \[\S+\] ?|\[[^\]]*\d\]:? )?")
ERROR = re.compile(
    r"[\w.]*(Error|Exception)(:|$)"  # the last line of a traceback
    r"|\S+( serve)?: error: "  # argparse, or a compiler
    r"|Fatal Python error|terminate called"
)
NEW_RECORD = re.compile(r"$|Traceback |\[|(DEBUG|INFO|WARNING)\b")


class ServerLog:
    """The last lines of a server's output, and the first errors in it, which usually caused the rest."""

    def __init__(self) -> None:
        self._last_lines: deque[str] = deque(maxlen=LAST_LINES_KEPT)
        self._errors: dict[str, list[str]] = {}  # by first line, since every rank repeats it
        self._unfinished_error: list[str] = []

    @property
    def tail(self) -> str:
        return "\n".join(list(self._last_lines))

    @property
    def errors(self) -> str:
        return "\n".join(line for lines in list(self._errors.values()) for line in lines)

    def add(self, line: str) -> None:
        """Take the next line of output."""
        line = COLOUR.sub("", line)
        self._last_lines.append(line)
        text = PREFIX.sub("", line, count=1)[:MAX_LINE_LENGTH]
        if ERROR.match(text):
            self._unfinished_error = [text]
            if len(self._errors) < ERRORS_KEPT:
                self._errors.setdefault(text, self._unfinished_error)
        elif NEW_RECORD.match(text) or line.startswith("["):
            self._unfinished_error = []
        elif 0 < len(self._unfinished_error) < LINES_PER_ERROR:
            self._unfinished_error.append(text)

    def forget_errors(self) -> None:
        """Drop the errors so far, because the server has survived them."""
        self._errors = {}
