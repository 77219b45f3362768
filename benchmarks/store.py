"""`push` and `pull` of 2 GB beside `aws s3 cp`, as whole commands. It leaves nothing under its prefix."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

from benchmarks.report import print_table

TRIALS = 4
# In a process of its own, because a child's peak memory counts what its parent had.
WRITE = "import sys, pathlib, benchmarks.synthetic as s; s.write_checkpoint(pathlib.Path(sys.argv[1]), 0, 2)"


def timed(*command: object) -> tuple[float, float, bytes]:
    """Seconds, peak megabytes and output."""
    os.sync()
    started = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6, output


def main(prefix: str, work: Path) -> None:
    timed(sys.executable, "-c", WRITE, model := work / "model")
    ours = (sys.executable, "-m", "nibbleflow")
    theirs = ("aws", "s3", "cp", "--recursive", "--quiet")
    out = work / "out"
    figures = defaultdict(list)
    version = json.loads(timed(*ours, "push", model, "--name", "m", "--store", work / "s", "--json")[2])[
        "version"
    ]
    shutil.rmtree(work / "s")
    for trial in range(TRIALS):
        store = f"{prefix.rstrip('/')}/{uuid4().hex}"
        pairs = [
            [
                ("aws s3 cp, up", (*theirs, model, f"{store}/plain")),
                ("push", (*ours, "push", model, "--name", "m", "--store", store)),
            ],
            [
                ("aws s3 cp, down", (*theirs, f"{store}/plain", out)),
                ("pull", (*ours, "pull", f"m@{version}", out, "--store", store)),
            ],
        ]
        for pair in pairs:
            for name, command in reversed(pair) if trial % 2 else pair:  # the second finds the disk busier
                figures[name].append(timed(*command))
                shutil.rmtree(out, ignore_errors=True)
        timed("aws", "s3", "rm", "--recursive", store)
    size = sum(path.stat().st_size for path in model.iterdir())
    rows = (
        (name, statistics.median(run[0] for run in runs), max(run[1] for run in runs))
        for name, runs in figures.items()
    )
    print_table(f"{size / 1e9:.2f} GB, median of {TRIALS}", ["Command", "Seconds", "Peak MB"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.store", description=__doc__)
    parser.add_argument("prefix", help="s3://BUCKET/PREFIX")
    with TemporaryDirectory() as scratch:
        main(parser.parse_args().prefix, Path(scratch))
