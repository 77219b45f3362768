"""What all tasks have in common."""

import logging
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import task
from prefect.cache_policies import NO_CACHE

from nibbleflow.errors import UnreachableError

P = ParamSpec("P")
R = TypeVar("R")
RETRY_SECONDS = [2.0, 10.0]

# Prefect forwards the loggers named in PREFECT_LOGGING_EXTRA_LOGGERS, but leaves their level alone.
if (logger := logging.getLogger("nibbleflow")).level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def _is_transient(_task: Any, _run: Any, state: Any) -> bool:
    return isinstance(state.data, UnreachableError)


def stage(name: str, retry: bool = False) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Never cached: Prefect keys a path by its name, and would answer for output that has been deleted."""
    return task(
        name=name,
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=len(RETRY_SECONDS) if retry else 0,
        retry_delay_seconds=RETRY_SECONDS,
        retry_condition_fn=_is_transient,
    )
