"""Finds out what a peer's Python holds and which GPUs it sees, without starting the server."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from nibbleflow.client.peers.commands import Peer
from nibbleflow.errors import UsageError
from nibbleflow.options.common import Device

INSPECTION_TIMEOUT_SECONDS = 600
LOOPBACK = "localhost,127.0.0.1"
MARKER = "nibbleflow-installation "  # a wrapper script or an import may print too
INSPECTION = f"""
import importlib, importlib.metadata, importlib.util, json, sys, sysconfig
package = sys.argv[1]
found = dict(version=None, gpus=[], scripts=sysconfig.get_path("scripts"))
if importlib.util.find_spec(package):
    try:
        found["version"] = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        found["version"] = importlib.import_module(package).__version__
    import torch
    if torch.cuda.is_available():
        found["gpus"] = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
print("\\n" + {MARKER!r} + json.dumps(found))
"""


@dataclass(frozen=True)
class Installation:
    """A peer as it is installed in one Python."""

    python: str
    version: str
    gpus: list[str]  # the names of those that it sees
    environment: dict[str, str]  # in which to start it


@cache
def inspect_installation(peer: Peer, engine_python: str | None, device: Device) -> Installation:
    """Ask a Python, by default this one, about the peer. Raise UsageError if it does not have it."""
    python = shutil.which(engine_python or sys.executable)
    if not python:
        raise UsageError(f"--engine-python {engine_python} is not a program that can be run on this host.")
    python = str(Path(python).absolute())  # not resolved: a virtual environment's Python is a link
    environment = _environment(peer, engine_python, device)
    try:
        with TemporaryDirectory() as empty_folder:
            done = subprocess.run(
                [python, "-c", INSPECTION, peer.package],
                env=environment,
                cwd=empty_folder,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=INSPECTION_TIMEOUT_SECONDS,
            )
    except (OSError, subprocess.TimeoutExpired) as error:
        reason = error.strerror if isinstance(error, OSError) else "it did not end"
        raise UsageError(f"{python} could not be asked for {peer.title}: {reason}.") from None
    reports = [line.removeprefix(MARKER) for line in done.stdout.splitlines() if line.startswith(MARKER)]
    if not reports:
        last_lines = done.stderr.strip().splitlines()[-3:] or ["It did not answer as a Python does."]
        raise UsageError("\n".join([f"{python} could not be asked for {peer.title}:", *last_lines]))
    found = json.loads(reports[-1])
    if not found["version"]:
        raise UsageError(
            f"{python} has no package {peer.package}. "
            f"Name the Python in which {peer.title} is installed with --engine-python."
        )
    # Both compile kernels with tools that pip puts beside Python, in an environment that nobody activated.
    environment["PATH"] = os.pathsep.join([environment.get("PATH", os.defpath), found["scripts"]])
    return Installation(python, found["version"], found["gpus"], environment)


def _environment(peer: Peer, engine_python: str | None, device: Device) -> dict[str, str]:
    """Return this process's environment without what is nibbleflow's, or would lock it out."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("NIBBLEFLOW_", "PREFECT_")) and name not in ("PYTHONPATH", "VLLM_API_KEY")
    }
    if engine_python:
        environment.pop("PYTHONHOME", None)
    elif python_path := _python_path_without_nibbleflow():
        environment["PYTHONPATH"] = python_path
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    environment["PYTHONUNBUFFERED"] = "1"
    environment.setdefault(peer.host_variable, "127.0.0.1")
    # SGLang warms up by asking itself.
    unproxied = environment.get("no_proxy") or environment.get("NO_PROXY")
    if unproxied != "*":
        environment["no_proxy"] = f"{unproxied},{LOOPBACK}" if unproxied else LOOPBACK
    return environment


def _python_path_without_nibbleflow() -> str:
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    folders = [Path(entry).absolute() for entry in entries if entry]
    return os.pathsep.join(str(folder) for folder in folders if not (folder / "nibbleflow").is_dir())
