"""Reads ahead and writes behind on threads, so that the device does not wait for the disk."""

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
WRITER_THREADS = 8


@contextmanager
def prefetch(load: Callable[[T], R], items: Iterable[T]) -> Iterator[Iterator[R]]:
    """Map `load` over `items`, loading the next result while this one is used. The first starts at once."""
    with ThreadPoolExecutor(1) as pool:
        jobs = (pool.submit(load, item) for item in items)
        pending = list(islice(jobs, 1))

        def results() -> Iterator[R]:
            while pending:
                pending.extend(islice(jobs, 1))
                yield pending.pop(0).result()

        yield results()


class BoundedExecutor:
    """A thread pool that holds only a few jobs, and so their data. A later call raises a job's error."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(WRITER_THREADS)
        self._pending = set[Future[object]]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._pool:
            if error_type is None:
                self.drain()

    def submit(self, job: Callable[[], object]) -> None:
        """Start a job, first waiting for a free thread."""
        self._wait_until(max_pending=WRITER_THREADS - 1)
        self._pending.add(self._pool.submit(job))

    def drain(self) -> None:
        """Wait for every job."""
        self._wait_until(max_pending=0)

    def _wait_until(self, max_pending: int) -> None:
        while len(self._pending) > max_pending:
            done, self._pending = wait(self._pending, return_when=FIRST_COMPLETED)
            for future in done:
                future.result()


class BackgroundWriter(BoundedExecutor):
    """Writes shards, and hashes each as soon as it is whole. Hashing goes on after the writing has ended."""

    def __init__(self, shard_writer: ShardWriter) -> None:
        super().__init__()
        self._shard_writer = shard_writer
        self._hash_pool = ThreadPoolExecutor(WRITER_THREADS)
        self._hash_jobs: dict[str, Future[FileRecord]] = {}

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            super().__exit__(error_type)
        finally:
            self._hash_pool.shutdown(wait=False, cancel_futures=error_type is not None)

    def write(self, tensors: Mapping[str, NDArray[Any]], byte_offset: int = 0) -> None:
        """Write each tensor's bytes from `byte_offset` on, on another thread."""
        self.submit(lambda: self.write_blocking(tensors, byte_offset))

    def write_blocking(self, tensors: Mapping[str, NDArray[Any]], byte_offset: int = 0) -> None:
        """Write each tensor's bytes from `byte_offset` on, on this thread."""
        for shard in self._shard_writer.write(tensors, byte_offset):
            self._hash_jobs[shard.name] = self._hash_pool.submit(hash_file, shard)

    def fsync(self) -> None:
        """Wait for every write, and flush the shards to the disk."""
        self.drain()
        self._shard_writer.fsync()

    def shard_hashes(self) -> dict[str, FileRecord]:
        """Wait for the hashes of the shards that were written entirely by this writer."""
        return {name: job.result() for name, job in self._hash_jobs.items()}
