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
from nibbleflow.settings import kernel_cache


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != 0:
        raise NibbleflowError(f"CUDA call failed: {result[0]!r}")
    return result[1] if len(result) == 2 else result[1:]


def _wgmma_overloads() -> bytes:
    """wgmma names each of its accumulators, so every width needs an instruction spelled out for it."""
    overloads = []
    for count in range(4, 49, 4):
        names = [f"%{number}" for number in range(count + 5)]
        operands = f"{{{', '.join(names[:count])}}}, {{{', '.join(names[count:-1])}}}, {names[-1]}"
        sums = ", ".join(f'"+f"(sums[{number}])' for number in range(count))
        overloads.append(f"""
__device__ __forceinline__ void wgmma(float (&sums)[{count}], const u32 (&a)[4], unsigned long long b) {{
  asm volatile("wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.bf16.bf16 {operands}, 1, 1, 1, 0;"
               : {sums} : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}}""")
    return "".join(overloads).encode()


def compile_cubin(name: str, defines: Mapping[str, int]) -> bytes:
    folder = Path(__file__).parent
    source = (folder / f"{name}.cu").read_bytes()
    headers = {path.name.encode(): path.read_bytes() for path in sorted(folder.glob("*.cuh"))}
    headers[b"wgmma.cuh"] = _wgmma_overloads()
    flags = ["--std=c++17", "-arch=sm_90a", *(f"-D{key.upper()}={value:d}" for key, value in defines.items())]
    key = hashlib.sha256(repr((source, headers, flags, nvrtc.nvrtcVersion())).encode()).hexdigest()[:24]
    cached = kernel_cache() / f"{name}-{key}.cubin"
    if cached.is_file():
        return cached.read_bytes()
    included = (len(headers), list(headers.values()), list(headers))
    program = _checked(nvrtc.nvrtcCreateProgram(source, f"{name}.cu".encode(), *included))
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
    """Launched to overlap the kernel before it, so it must wait (`griddepcontrol.wait`) for its inputs.

    A source that needs dynamic shared memory says how much in a constant named `shared_bytes`.
    """

    def __init__(self, name: str, defines: Mapping[str, int], threads: int) -> None:
        cubin = compile_cubin(name, defines)
        torch.cuda.current_stream().query()  # gives this thread a CUDA context
        self._module = _checked(driver.cuModuleLoadData(cubin))
        self._function = _checked(driver.cuModuleGetFunction(self._module, name.encode()))
        overlap = driver.CUlaunchAttribute()
        overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        self._config = config = driver.CUlaunchConfig()
        config.blockDimX = threads
        config.blockDimY = 1
        config.blockDimZ = 1
        config.gridDimZ = 1
        config.attrs = [overlap]
        config.numAttrs = 1
        status, address, _ = driver.cuModuleGetGlobal(self._module, b"shared_bytes")
        if status != driver.CUresult.CUDA_ERROR_NOT_FOUND:
            size = ctypes.c_int()
            _checked(driver.cuMemcpyDtoH(ctypes.addressof(size), address, ctypes.sizeof(size)))
            most = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(driver.cuFuncSetAttribute(self._function, most, size.value))
            config.sharedMemBytes = size.value

    def launch(
        self, grid: tuple[int, int], tensors: Sequence[torch.Tensor | None], ints: Sequence[int]
    ) -> None:
        config = self._config
        config.gridDimX, config.gridDimY = grid
        config.hStream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
        values = (*(0 if tensor is None else tensor.data_ptr() for tensor in tensors), *ints)
        types = (ctypes.c_void_p,) * len(tensors) + (ctypes.c_int,) * len(ints)
        _checked(driver.cuLaunchKernelEx(config, self._function, (values, types), 0))
