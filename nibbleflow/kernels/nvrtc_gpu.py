"""Compiles a CUDA source file of this package with NVRTC, caches it on disk, and launches it."""

import ctypes
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from cuda.bindings import driver, nvrtc

from nibbleflow.errors import NibbleflowError
from nibbleflow.settings import home


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != 0:
        raise NibbleflowError(f"CUDA call failed: {result[0]!r}")
    return result[1] if len(result) == 2 else result[1:]


def compile_cubin(name: str, defines: Mapping[str, int], capability: tuple[int, int]) -> bytes:
    source = Path(__file__).with_name(f"{name}.cu").read_bytes()
    flags = ["--std=c++17", "-arch=sm_{}{}".format(*capability), *(f"-D{k}={v}" for k, v in defines.items())]
    key = hashlib.sha256(source + repr((flags, _checked(nvrtc.nvrtcVersion()))).encode()).hexdigest()[:24]
    cached = home() / "kernels" / f"{name}-{key}.cubin"
    if cached.is_file():
        return cached.read_bytes()
    program = _checked(nvrtc.nvrtcCreateProgram(source, f"{name}.cu".encode(), 0, [], []))
    if nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])[0] != 0:
        log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        nvrtc.nvrtcGetProgramLog(program, log)
        raise NibbleflowError(f"{name}.cu did not compile:\n{log.decode()}")
    cubin = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
    _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    nvrtc.nvrtcDestroyProgram(program)
    cached.parent.mkdir(parents=True, exist_ok=True)
    draft = cached.with_name(f".{uuid4().hex}")
    draft.write_bytes(cubin)
    draft.replace(cached)
    return cubin


class CudaKernel:
    """Launched to overlap the kernel before it, so it must wait (`griddepcontrol.wait`) for its inputs."""

    def __init__(self, name: str, defines: Mapping[str, int], threads: int) -> None:
        cubin = compile_cubin(name, defines, torch.cuda.get_device_capability())
        torch.cuda.current_stream().query()  # gives this thread a CUDA context
        self._module = _checked(driver.cuModuleLoadData(cubin))
        self._function = _checked(driver.cuModuleGetFunction(self._module, name.encode()))
        overlap = driver.CUlaunchAttribute()
        overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        self._config = config = driver.CUlaunchConfig()
        config.blockDimX, config.blockDimY, config.blockDimZ, config.gridDimZ = threads, 1, 1, 1
        config.attrs, config.numAttrs = [overlap], 1

    def launch(
        self, grid: tuple[int, int], tensors: Sequence[torch.Tensor | None], ints: Sequence[int]
    ) -> None:
        config = self._config
        config.gridDimX, config.gridDimY = grid
        config.hStream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
        values = (*(0 if tensor is None else tensor.data_ptr() for tensor in tensors), *ints)
        types = (ctypes.c_void_p,) * len(tensors) + (ctypes.c_int,) * len(ints)
        _checked(driver.cuLaunchKernelEx(config, self._function, (values, types), 0))
