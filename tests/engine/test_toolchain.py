"""What a GPU host lacks is named at the start, with its cure. The tools and the driver are stand-ins."""

import logging
import tomllib
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from nibbleflow.engine.backends import device, toolchain
from nibbleflow.errors import UnsupportedError


def write_tool(path, output=""):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{output}'\n")
    path.chmod(0o755)


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.getLogger("nibbleflow"), "propagate", True)
    for name in ("FLASHINFER_NVCC", "CXX", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(toolchain.sysconfig, "get_path", lambda _: str(tmp_path / "scripts"))
    monkeypatch.setattr(toolchain, "DEVICE_FOLDER", tmp_path)
    monkeypatch.setattr(toolchain, "_driver_major", lambda: 12)
    return tmp_path


def test_each_missing_tool_is_named(host, monkeypatch):
    def reason():
        return device.gpu_unsupported_reason()

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(device, "find_spec", lambda name: name != "humming")
    assert "humming missing; install nibbleflow with its `gpu` extra" in reason()
    monkeypatch.setattr(device, "find_spec", lambda name: True)
    assert f"nvcc does not run at {host}/bin/nvcc; install the CUDA 13 toolkit" in reason()
    for release, complaint in [(11, "cannot compile for Hopper"), (13, "update the driver"), (12, "g++")]:
        write_tool(host / "bin/nvcc", f"Cuda compilation tools, release {release}.0, V{release}.0.88")
        assert complaint in reason()
    write_tool(host / "bin/c++")
    assert "ninja is missing" in reason()
    write_tool(host / "scripts/ninja")
    assert reason() is None
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (10, 0))
    assert "CUDA 12.0, which is too old for Blackwell" in reason()
    toolchain.prepare_compilers()
    assert toolchain.shutil.which("ninja") == str(host / "scripts/ninja")


def test_a_gpu_that_torch_cannot_use_is_not_passed_over_in_silence(host, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert device.choose_device("auto") == "cpu" and not caplog.messages
    (host / "nvidia0").touch()
    with pytest.raises(UnsupportedError, match=r"supports CUDA 12.*needs CUDA 13\.0\. Update the driver"):
        device.choose_device("auto")
    assert device.choose_device("cpu") == "cpu"
    monkeypatch.setattr(torch.version, "cuda", None)
    assert device.choose_device("auto") == "cpu" and "built for CPUs" in caplog.text


def test_the_gpu_extra_allows_only_what_the_start_calls_tested(host, monkeypatch, caplog):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    allowed = {
        item.name: item.specifier for item in map(Requirement, project["optional-dependencies"]["gpu"])
    }
    for package, tested in toolchain.TESTED_RELEASES.items():
        major, minor = map(int, tested.split("."))
        releases = [f"{major}.{minor + step}.1" for step in (-1, 0, 1)]
        assert list(allowed[package].filter(releases)) == [f"{tested}.1"]
    monkeypatch.setattr(toolchain, "version", {"torch": "2.11.0+cu130", "triton": "3.9.0"}.get)
    toolchain.prepare_compilers()
    (warning,) = caplog.messages
    assert "triton is 3.9.0" in warning and "only with 3.6" in warning
