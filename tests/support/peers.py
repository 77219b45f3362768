"""Installs stand-ins for SGLang and vLLM, behind a wrapper script as their Python."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import psutil

MODULES = {"sglang": "sglang/launch_server.py", "vllm": "vllm/entrypoints/openai/api_server.py"}
VERSIONS = {"sglang": "0.5.17", "vllm": "0.26.0"}
TORCH = """
import os, types
gpus = [] if os.environ.get("CUDA_VISIBLE_DEVICES") == "" else {gpus!r}
cuda = types.SimpleNamespace(
    is_available=lambda: bool(gpus), device_count=lambda: len(gpus), get_device_name=gpus.__getitem__
)
"""


class StandIn:
    """One peer in a site of its own. `python` is for --engine-python."""

    def __init__(self, folder, package, gpus=()):
        self.package = package
        self._site = folder / "site"
        self._launches = folder / "launches.jsonl"
        module = self._site / MODULES[package]
        module.parent.mkdir(parents=True)
        (self._site / package / "__init__.py").touch()
        shutil.copy(Path(__file__).with_name("peer_server.py"), module)
        self.install(VERSIONS[package], gpus)
        self._launches.touch()

        # Without site-packages, only an inherited path or working folder could show it nibbleflow.
        script = folder / "python"
        script.write_text(
            "#!/bin/sh\n"
            "echo Activated.\n"
            f"export LAUNCHES={shlex.quote(str(self._launches))} PYTHONDONTWRITEBYTECODE=1\n"
            f"export PYTHONPATH={shlex.quote(str(self._site))}${{PYTHONPATH:+:$PYTHONPATH}}\n"
            f'exec {shlex.quote(sys.executable)} -S "$@"\n'
        )
        script.chmod(0o755)
        self.python = str(script)

    def install(self, version, gpus=()):
        metadata = self._site / f"{self.package}-0.dist-info" / "METADATA"
        metadata.parent.mkdir(exist_ok=True)
        metadata.write_text(f"Name: {self.package}\nVersion: {version}\n")
        (self._site / "torch.py").write_text(TORCH.format(gpus=list(gpus)))

    def options(self, **changes):
        return {"engine": self.package, "engine_python": self.python} | changes

    @property
    def launches(self):
        """The arguments and surroundings of each server that was started."""
        return [json.loads(line) for line in self._launches.read_text().splitlines()]

    @property
    def survivors(self):
        """The ids of their processes that are left."""
        return [pid for launch in self.launches for pid in launch["pids"] if psutil.pid_exists(pid)]
