"""Long steps show a bar on a terminal, and log lines elsewhere."""

import logging
import queue
import re
import threading
from logging.handlers import QueueHandler

import pytest

from nibbleflow import progress
from nibbleflow.progress import BYTES, show_progress


@pytest.fixture
def lines(monkeypatch):
    """The lines that are logged, without a pause between them."""
    records = queue.Queue()
    logger = logging.Logger("progress", logging.INFO)
    logger.addHandler(QueueHandler(records))
    monkeypatch.setattr(progress, "log", logger)
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0.001)
    return iter(lambda: records.get(timeout=60).getMessage(), None)


def test_without_a_terminal_a_step_is_logged_even_while_nothing_completes(lines, capsys):
    threads = set(threading.enumerate())
    with show_progress("Quantizing", 1200, "layers", initial=2) as advance:
        for _ in range(2):
            assert re.fullmatch(r"Quantizing: 2 of 1,200 layers after [\d:]+", next(lines))
        advance(3)
        line = next(line for line in lines if ": 2 of" not in line)
    assert re.fullmatch(r"Quantizing: 5 of 1,200 layers after [\d:]+, about [\d:]+ left", line)
    assert set(threading.enumerate()) <= threads
    assert not capsys.readouterr().err


def test_bytes_are_logged_as_megabytes(lines):
    with show_progress("Pulling", 2_500_000, BYTES):
        assert next(lines).startswith("Pulling: 0.0 of 2.5 MB")


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setattr(progress, "has_terminal", lambda: True)
    with show_progress("Evaluating", 4, "answers"):
        assert re.search(r"Evaluating: +0%.*0/4", capsys.readouterr().err)
