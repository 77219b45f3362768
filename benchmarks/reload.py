"""What a reload costs the trainer who asks for it, and the clients who keep generating meanwhile."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.report import print_table
from benchmarks.silence import CLIENTS, under_load
from nibbleflow.client.launch import EngineProcess

RELOADS = {"device": 4, "host": 2}
PHASES = ("inspect", "stage", "drain", "commit")


def run(a: Path, b: Path) -> None:
    header = ["Staging", "Reload", "Reply", *PHASES, "Longest silence before", "Longest silence during"]
    rows = (row for staging in RELOADS for row in _rows(a, b, staging))
    print_table(f"Reloads beside {CLIENTS} clients, in ms", header, rows)


def _rows(a: Path, b: Path, staging: str) -> Iterator[tuple[object, ...]]:
    with EngineProcess(a, "cuda", [f"--staging={staging}"]) as engine:
        client = engine.wait_until_ready()
        for number in range(RELOADS[staging]):
            with under_load(engine.url) as silence:
                reloaded = client.reload(a if number % 2 else b)
            phases = [reloaded.phases[name] for name in PHASES]
            seconds = [reloaded.seconds, *phases, silence.before, silence.during]
            yield staging, number + 1, *(value * 1e3 for value in seconds)
