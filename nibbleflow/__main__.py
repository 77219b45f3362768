"""Runs the command line, for `python -m nibbleflow`."""

from nibbleflow.cli.main import main

main()
