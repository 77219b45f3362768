"""Run as a script by `read_pool`: copies stretches of files into shared memory and hashes them."""

import mmap
import os
import struct
import sys

import xxhash

JOB = struct.Struct("5q")  # a ticket, the parent's file descriptor, offset, length, place in shared memory
RESULT = struct.Struct("2q16s")  # the ticket, an errno or 0, the digest
ENDED_EARLY = -1
PIECE_BYTES = 256 << 10  # hashed while it is still in the core's cache


def copy_and_hash(path: str, offset: int, into: memoryview) -> tuple[int, bytes]:
    digest = xxhash.xxh3_128()
    done = 0
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            file.seek(offset)
            while done < len(into):
                if not (count := file.readinto(into[done : done + PIECE_BYTES])):
                    return ENDED_EARLY, b""
                digest.update(into[done : done + count])  # type: ignore[arg-type]
                done += count
    except OSError as error:
        return error.errno or ENDED_EARLY, b""
    return 0, digest.digest()


def main(parent: int, memory: int) -> None:
    os.nice(10)  # serving comes first
    shared = memoryview(mmap.mmap(memory, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE))
    while job := os.read(sys.stdin.fileno(), JOB.size):
        ticket, file, offset, length, place = JOB.unpack(job)
        outcome = copy_and_hash(f"/proc/{parent}/fd/{file}", offset, shared[place : place + length])
        os.write(sys.stdout.fileno(), RESULT.pack(ticket, *outcome))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
