"""Declares a flow's step as a Prefect task, and tells Prefect which earlier steps it really uses.

Left alone, Prefect links two tasks whenever one's argument shares any object, even a string, with the other's
result. So it is shown neither: a step depends on those whose results its arguments are, or contain.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, Generic, ParamSpec, TypeVar

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.context import TaskRunContext
from prefect.utilities.annotations import quote
from prefect.utilities.collections import StopVisiting, visit_collection

from nibbleflow.errors import UnreachableError

P = ParamSpec("P")
R = TypeVar("R")
RETRY_SECONDS = [2.0, 10.0]

# Prefect forwards the loggers named in PREFECT_LOGGING_EXTRA_LOGGERS, but leaves their level alone.
if (logger := logging.getLogger("nibbleflow")).level == logging.NOTSET:
    logger.setLevel(logging.INFO)

# From the id of each result so far to the box or future that Prefect knows it by, which keeps it alive.
_results: ContextVar[dict[int, object]] = ContextVar("results")


class _Box(Generic[R]):
    """A task's result, in a container that Prefect does not look into."""

    def __init__(self, value: R) -> None:
        self.value = value


class Step(Generic[P, R]):
    """A Prefect task that is called like the function that it wraps. Only a flow calls one, never a step."""

    def __init__(self, function: Callable[P, R], name: str, subject: str, retry: bool) -> None:
        @wraps(function)
        def boxed(*args: P.args, **kwargs: P.kwargs) -> _Box[R]:
            return _Box(function(*args, **kwargs))

        self._task: Any = task(
            name=name,
            task_run_name=f"{name} {subject}".strip(),
            cache_policy=NO_CACHE,  # Prefect keys a path by its name, and would answer for deleted output
            persist_result=False,
            retries=len(RETRY_SECONDS) if retry else 0,
            retry_delay_seconds=RETRY_SECONDS,
            retry_condition_fn=_is_transient,
        )(boxed)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run the step in this thread."""
        box = _start(self._task, args, kwargs)
        return _record(box.value, box)

    def submit(self, *args: P.args, **kwargs: P.kwargs) -> Callable[[], R]:
        """Start the step in another thread, and return a function that waits for its result."""
        future = _start(self._task.submit, args, kwargs)
        return lambda: _record(future.result().value, future)


def step(name: str, subject: str = "", *, retry: bool = False) -> Callable[[Callable[P, R]], Step[P, R]]:
    """Declare a step. Its runs are named for `subject`, which is a format string over its parameters.

    With `retry`, it runs again when a hub, store or server does not answer, so it must be safe to repeat.
    """
    return lambda function: Step(function, name, subject, retry)


@contextmanager
def tracking_results() -> Iterator[None]:
    """Remember the steps' results for the length of one flow run."""
    token = _results.set({})
    try:
        yield
    finally:
        _results.reset(token)


def _start(call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if TaskRunContext.get():
        raise RuntimeError(
            "A step called another, which would multiply their retries. Call both from the flow."
        )
    results = _results.get()
    upstream = {}

    def visit(value: object) -> None:
        if id(value) in results:
            upstream[id(value)] = results[id(value)]
            raise StopVisiting

    visit_collection([args, kwargs], visit)
    quoted = {name: quote(value) for name, value in kwargs.items()}
    return call(*map(quote, args), **quoted, wait_for=list(upstream.values()))


def _record(value: R, handle: object) -> R:
    if value is not None and not isinstance(value, bool):  # these are the same object wherever they occur
        _results.get()[id(value)] = handle
    return value


def _is_transient(_task: Any, _run: Any, state: Any) -> bool:
    return isinstance(state.data, UnreachableError)
