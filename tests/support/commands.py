"""Runs a command in this process, which is far quicker than starting another."""

import io
import json
from contextlib import redirect_stdout
from functools import cache

import typer

from nibbleflow.cli.main import app


@cache
def _commands():
    return typer.main.get_command(app).commands


def run(name, *arguments):
    """Return what a command prints, parsed under --json. Its errors are raised."""
    with redirect_stdout(io.StringIO()) as output:
        _commands()[name].main([str(argument) for argument in arguments], standalone_mode=False)
    return json.loads(output.getvalue()) if "--json" in arguments else output.getvalue()
