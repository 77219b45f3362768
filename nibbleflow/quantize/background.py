"""Reading ahead and writing behind, so that the device does not wait for the disk."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import islice
from typing import Any, Self, TypeVar

from numpy.typing import NDArray

from nibbleflow.files.hashing import FileRecord, hash_file
from nibbleflow.files.writer import ShardWriter

T = TypeVar("T")
R = TypeVar("R")
WRITERS = 8


@contextmanager
def one_ahead(make: Callable[[T], R], items: Iterable[T]) -> Iterator[Iterator[R]]:
    """Like `map`, with the next result being made while this one is used. The first is begun at once."""
    with ThreadPoolExecutor(1) as pool:
        jobs = (pool.submit(make, item) for item in items)
        pending = list(islice(jobs, 1))

        def results() -> Iterator[R]:
            while pending:
                pending.extend(islice(jobs, 1))
                yield pending.pop(0).result()

        yield results()


class Backlog:
    """Holds only a few jobs, and so only a few jobs' data. A job's error is raised by a later call."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(WRITERS)
        self._pending = set[Future[object]]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._pool:
            if kind is None:
                self.finish()

    def add(self, job: Callable[[], object]) -> None:
        self._wait_until(WRITERS - 1)
        self._pending.add(self._pool.submit(job))

    def finish(self) -> None:
        self._wait_until(0)

    def _wait_until(self, left: int) -> None:
        while len(self._pending) > left:
            done, self._pending = wait(self._pending, return_when=FIRST_COMPLETED)
            for future in done:
                future.result()


class Output(Backlog):
    """Writes shards, and hashes each as soon as it is whole. Hashing goes on after the writing has ended."""

    def __init__(self, writer: ShardWriter) -> None:
        super().__init__()
        self._writer = writer
        self._hashers = ThreadPoolExecutor(WRITERS)
        self._hashing: dict[str, Future[FileRecord]] = {}

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            super().__exit__(kind)
        finally:
            self._hashers.shutdown(wait=False, cancel_futures=kind is not None)

    def write(self, contents: Mapping[str, NDArray[Any]]) -> None:
        self.add(lambda: self.write_now(contents))

    def write_now(self, contents: Mapping[str, NDArray[Any]], skip: int = 0) -> None:
        for shard in self._writer.write(contents, skip):
            self._hashing[shard.name] = self._hashers.submit(hash_file, shard)

    def make_durable(self) -> None:
        self.finish()
        self._writer.make_durable()

    def hashed(self) -> dict[str, FileRecord]:
        return {name: job.result() for name, job in self._hashing.items()}
