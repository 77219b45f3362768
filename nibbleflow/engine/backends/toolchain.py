"""Checks the driver, compilers and libraries that a GPU needs, so that none fails minutes into a start."""

import ctypes
import logging
import os
import re
import shutil
import subprocess
import sysconfig
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from nibbleflow.errors import UnsupportedError

log = logging.getLogger(__name__)
TESTED_RELEASES = {"torch": "2.11", "triton": "3.6"}  # on a GPU; the `gpu` extra asks for the same
MIN_NVCC_MAJOR = 12  # the first that compiles for Hopper's sm_90a
MIN_BLACKWELL_NVCC = (12, 9)
BLACKWELL = (10, 0)
NVCC_SECONDS = 60
DEVICE_FOLDER = Path("/dev")


def require_no_unusable_gpu() -> None:
    """Say why PyTorch sees no GPU on a host that has one. Raise UnsupportedError if the driver is too old."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not any(DEVICE_FOLDER.glob("nvidia[0-9]*")):
        return
    if torch.version.cuda is None:
        log.warning("This host has a GPU, but PyTorch is built for CPUs. Install its CUDA build to use it.")
        return
    driver = _driver_major()
    if driver is None:
        log.warning("This host has a GPU, but libcuda.so.1 cannot be loaded. Install NVIDIA's driver.")
    elif driver < int(torch.version.cuda.partition(".")[0]):
        raise UnsupportedError(
            f"NVIDIA's driver supports CUDA {driver}, and this PyTorch needs CUDA {torch.version.cuda}. "
            f"Update the driver, install PyTorch's build for CUDA {driver}, or use --device cpu."
        )
    else:
        log.warning(
            "This host has a GPU that PyTorch cannot open. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )


def missing_compiler() -> str | None:
    """Name a tool with which FlashInfer or Triton compiles and that is missing, and its cure."""
    nvcc = _nvcc_path()
    full_release = _nvcc_release(nvcc)
    cure = "install the CUDA 13 toolkit, and set CUDA_HOME to its folder"
    if full_release is None:
        return f"nvcc does not run at {nvcc}; {cure}"
    release, minor = full_release
    if torch.cuda.get_device_capability() >= BLACKWELL and full_release < MIN_BLACKWELL_NVCC:
        return f"{nvcc} is of CUDA {release}.{minor}, which is too old for Blackwell; {cure}"
    if release < MIN_NVCC_MAJOR:
        return f"{nvcc} is of CUDA {release}, which cannot compile for Hopper; {cure}"
    if (driver := _driver_major()) and driver < release:
        return (
            f"{nvcc} is of CUDA {release}, and the driver supports only CUDA {driver}; "
            "update the driver, or set CUDA_HOME to an older toolkit"
        )
    if not (os.environ.get("CXX") or shutil.which("c++")):
        return "there is no C++ compiler; install g++"
    if not shutil.which("ninja", path=_tool_path()):
        return "ninja is missing; install nibbleflow with its `gpu` extra"
    return None


def prepare_compilers() -> None:
    """Put the tools that pip installed on the path, and warn of each library of an untested release."""
    os.environ["PATH"] = _tool_path()
    for package, tested in TESTED_RELEASES.items():
        try:
            installed = version(package)
        except PackageNotFoundError:  # a build under another name
            installed = "of an unknown version"
        if not installed.startswith(f"{tested}."):
            log.warning(
                "%s is %s, and the GPU kernels were tested only with %s. The `gpu` extra installs that.",
                package,
                installed,
                tested,
            )


def _tool_path() -> str:
    """Return the path with the folder of pip's programs, which it lacks unless the environment is active."""
    return os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])


def _nvcc_path() -> str:
    """Return where FlashInfer will look for nvcc."""
    if nvcc := os.environ.get("FLASHINFER_NVCC"):
        return nvcc
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return f"{home}/bin/nvcc"
    return shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"


def _nvcc_release(nvcc: str) -> tuple[int, int] | None:
    try:
        done = subprocess.run([nvcc, "--version"], capture_output=True, timeout=NVCC_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return None
    match = re.search(rb"release (\d+)\.(\d+)", done.stdout)
    return (int(match[1]), int(match[2])) if match else None


def _driver_major() -> int | None:
    """Return the newest major release of CUDA that the driver supports, or None if there is no driver."""
    release = ctypes.c_int()
    try:
        status = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(release))
    except OSError:
        return None
    return release.value // 1000 if status == 0 else None
