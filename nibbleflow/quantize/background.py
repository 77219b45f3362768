"""Reading ahead and writing behind, so that the device does not wait for the disk."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Self, TypeVar

T = TypeVar("T")
R = TypeVar("R")
WRITERS = 6


def one_ahead(make: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """Like `map`, with the next result being made while this one is used."""
    with ThreadPoolExecutor(1) as pool:
        pending: list[Future[R]] = []
        for item in items:
            pending.append(pool.submit(make, item))
            if len(pending) == 2:
                yield pending.pop(0).result()
        if pending:
            yield pending.pop().result()


class Backlog:
    """Holds only a few jobs, and so only a few jobs' data. A job's error is raised by a later call."""

    def __init__(self) -> None:
        self._pool, self._pending = ThreadPoolExecutor(WRITERS), set[Future[None]]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._pool:
            if kind is None:
                self.finish()

    def add(self, job: Callable[[], None]) -> None:
        self._wait_until(WRITERS - 1)
        self._pending.add(self._pool.submit(job))

    def finish(self) -> None:
        self._wait_until(0)

    def _wait_until(self, left: int) -> None:
        while len(self._pending) > left:
            done, self._pending = wait(self._pending, return_when=FIRST_COMPLETED)
            for future in done:
                future.result()
