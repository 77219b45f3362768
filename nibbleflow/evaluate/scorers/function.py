"""Scores replies with a function of the user's own."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate.options import anchored_scorer
from nibbleflow.evaluate.problem import Problem
from nibbleflow.evaluate.replies import after_thinking
from nibbleflow.evaluate.scorers.interface import MAX_GIVEN_CHARACTERS, Mark, Scorer


@dataclass(frozen=True)
class FunctionScorer(Scorer):
    """Calls `function(reply, row)`, which says whether the reply is right."""

    label: str
    source_hash: str
    function: Callable[[str, dict[str, Any]], object] = field(compare=False)

    @classmethod
    def load(cls, reference: str) -> Self:
        """Import MODULE:FUNCTION or FILE.py:FUNCTION. A module in the working folder is found first."""
        where, _, function_name = anchored_scorer(reference, Path()).rpartition(":")
        try:
            module = _import_file(Path(where)) if where.endswith(".py") else importlib.import_module(where)
        except Exception as error:
            raise NibbleflowError(
                f"The scorer {reference} cannot be imported on this host ({type(error).__name__}: {error})."
            ) from None
        function = getattr(module, function_name, None)
        if not callable(function):
            raise NibbleflowError(f"The scorer's module {where} has no function called {function_name}.")
        source = Path(module.__file__).read_bytes() if getattr(module, "__file__", None) else b""  # type: ignore[arg-type]
        return cls(f"{module.__name__}:{function_name}", hashlib.sha256(source).hexdigest()[:16], function)

    @property
    def name(self) -> str:
        return self.label

    @property
    def code_identity(self) -> str:
        return self.source_hash

    def with_gold(self, problem: Problem) -> Problem:
        return replace(problem, answer=self.read_gold(problem))  # the function may need no `answer`

    def read_gold(self, problem: Problem) -> str:
        return problem.solution.strip()

    def doubts(self, problems: list[Problem]) -> Iterator[str]:
        """Try the function on one gold answer, so that a mistake in it shows before any model runs."""
        first = problems[0]
        if not self.mark(first, first.solution).correct and first.solution:
            yield f"The scorer {self.name} marks the first row's own answer as wrong."

    def read_reply(self, problem: Problem, reply: str) -> str | None:
        text = after_thinking(reply)
        return None if text is None else text.strip()

    def mark(self, problem: Problem, reply: str) -> Mark:
        text = self.read_reply(problem, reply)
        if text is None:
            return Mark(None, correct=False)
        row = deepcopy(problem.row.fields)
        if problem.solution:
            row.setdefault("answer", problem.solution)
        try:
            score = self.function(text, row)
        except Exception as error:
            raise problem.refusal(
                f"the scorer {self.name} raised {type(error).__name__}: {error}, on the reply {text[:200]!r}."
            ) from None
        if score not in (True, False):
            raise problem.refusal(f"the scorer {self.name} must return True or False, not {score!r:.60}.")
        return Mark(text[:MAX_GIVEN_CHARACTERS], bool(score))


def _import_file(path: Path) -> ModuleType:
    """Run a file as a module, which can import the files beside it."""
    specification = importlib.util.spec_from_file_location(path.stem, path)
    assert specification and specification.loader
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    module = importlib.util.module_from_spec(specification)
    sys.modules.setdefault(path.stem, module)  # dataclasses look their module up
    specification.loader.exec_module(module)
    return module
