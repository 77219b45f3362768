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
from typing import NamedTuple
from uuid import uuid4

from benchmarks.report import print_table

TRIALS = 4
# In a process of its own, because a child's peak memory counts what its parent had.
WRITE_MODEL = """
import pathlib, sys
from benchmarks import synthetic
synthetic.write_checkpoint(pathlib.Path(sys.argv[1]), 0, 2)
"""


class Timing(NamedTuple):
    """What one command took, and what it printed."""

    seconds: float
    peak_megabytes: float
    output: bytes


def timed(*command: object) -> Timing:
    """Run a command and measure it. Exit if it fails."""
    os.sync()
    started = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    return Timing(time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6, output)


def main(prefix: str, scratch: Path) -> None:
    """Time both tools' uploads and downloads under `prefix`, and print the table."""
    model = scratch / "model"
    timed(sys.executable, "-c", WRITE_MODEL, model)
    nibbleflow = (sys.executable, "-m", "nibbleflow")
    aws_cp = ("aws", "s3", "cp", "--recursive", "--quiet")
    out = scratch / "out"
    timings = defaultdict(list)
    local_push = timed(*nibbleflow, "push", model, "--name", "m", "--store", scratch / "s", "--json")
    version = json.loads(local_push.output)["version"]
    shutil.rmtree(scratch / "s")
    for trial in range(TRIALS):
        store = f"{prefix.rstrip('/')}/{uuid4().hex}"
        pairs = [
            [
                ("aws s3 cp, up", (*aws_cp, model, f"{store}/plain")),
                ("push", (*nibbleflow, "push", model, "--name", "m", "--store", store)),
            ],
            [
                ("aws s3 cp, down", (*aws_cp, f"{store}/plain", out)),
                ("pull", (*nibbleflow, "pull", f"m@{version}", out, "--store", store)),
            ],
        ]
        for pair in pairs:
            if trial % 2:  # the second finds the disk busier, so they take turns
                pair.reverse()
            for name, command in pair:
                timings[name].append(timed(*command))
                shutil.rmtree(out, ignore_errors=True)
        timed("aws", "s3", "rm", "--recursive", store)
    size = sum(path.stat().st_size for path in model.iterdir())
    rows = (
        (name, statistics.median(run.seconds for run in runs), max(run.peak_megabytes for run in runs))
        for name, runs in timings.items()
    )
    print_table(f"{size / 1e9:.2f} GB, median of {TRIALS}", ["Command", "Seconds", "Peak MB"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.store", description=__doc__)
    parser.add_argument("prefix", help="s3://BUCKET/PREFIX")
    with TemporaryDirectory() as scratch:
        main(parser.parse_args().prefix, Path(scratch))
