"""The script that `read_pool` runs: it copies ranges of files into shared memory and hashes them."""

import mmap
import os
import struct
import sys

import xxhash

JOB = struct.Struct("5q")  # a ticket, then the fields of a ReadRequest, whose descriptor is the parent's
RESULT = struct.Struct("2q16s")  # the ticket, the status, the digest
ENDED_EARLY = -1
PIECE_BYTES = 256 << 10  # hashed while it is still in the core's cache


def copy_and_hash(path: str, offset: int, target: memoryview) -> tuple[int, bytes]:
    """Fill `target` from a file. Return a status (0, an errno or ENDED_EARLY) and the bytes' digest."""
    digest = xxhash.xxh3_128()
    position = 0
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            file.seek(offset)
            while position < len(target):
                num_read = file.readinto(target[position : position + PIECE_BYTES])
                if not num_read:
                    return ENDED_EARLY, b""
                digest.update(target[position : position + num_read])  # type: ignore[arg-type]
                position += num_read
    except OSError as error:
        return error.errno or ENDED_EARLY, b""
    return 0, digest.digest()


def main(parent_pid: int, memory_fd: int) -> None:
    """Take jobs from standard input until it closes, and write each result to standard output."""
    os.nice(10)  # serving comes first
    memory = memoryview(mmap.mmap(memory_fd, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE))
    while job := os.read(sys.stdin.fileno(), JOB.size):
        ticket, fd, file_offset, length, memory_offset = JOB.unpack(job)
        target = memory[memory_offset : memory_offset + length]
        status, digest = copy_and_hash(f"/proc/{parent_pid}/fd/{fd}", file_offset, target)
        os.write(sys.stdout.fileno(), RESULT.pack(ticket, status, digest))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
