"""Hashes a saved checkpoint as an engine does, so that a trainer can say which weights it expects."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from nibbleflow.files.hashing import HASH_BLOCK, block_digest, file_digest, weight_version
from nibbleflow.files.weight_files import select_partial_weights, select_weights

NUM_THREADS = 8


def hash_weights(folder: Path, is_partial: bool) -> str:
    """Return the hash of the shards that a whole or a partial reload of this folder would read."""
    present = [path.name for path in folder.iterdir()]
    names = (select_partial_weights if is_partial else select_weights)(folder, present).shards
    with ThreadPoolExecutor(NUM_THREADS) as pool:
        digests = {name: pool.submit(_hash_shard, folder / name) for name in names}
    return weight_version({name: digest.result() for name, digest in digests.items()})


def _hash_shard(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(map(block_digest, iter(partial(file.read, HASH_BLOCK), b"")))
