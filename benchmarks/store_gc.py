"""Times `gc` on a model with 50 and with 500 small versions, each of which was once in production.

Usage: python -m benchmarks.store_gc STORE
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

from nibbleflow.checkpoint.manifest import Manifest
from nibbleflow.files.hashing import hash_files
from nibbleflow.registry.gc import GarbageCollector
from nibbleflow.registry.registry import Registry


def time_gc(registry: Registry, num_versions: int) -> float:
    name = f"gc-{uuid4().hex[:8]}"
    move = None
    with TemporaryDirectory() as folder:
        for number in range(num_versions):
            Path(folder, "file").write_text(str(number))
            manifest = Manifest(weight_version="w", files=hash_files(Path(folder), ["file"]))
            registry.push(Path(folder), name, manifest)
            move = registry.aliases(name).move("production", manifest.version, move, "a benchmark", None)
    started = time.perf_counter()
    GarbageCollector(registry, name, keep=3, keep_days=0).run(dry_run=False)
    return time.perf_counter() - started


if __name__ == "__main__":
    for count in (50, 500):
        print(f"{count} versions: {time_gc(Registry(sys.argv[1]), count):.2f} s")
