"""The compilation of this package's CUDA sources with NVRTC, their cache on disk, and their launch."""

import ctypes
import hashlib
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from uuid import uuid4

import torch
from cuda.bindings import driver, nvrtc

from nibbleflow.errors import NibbleflowError
from nibbleflow.kernels.driver_gpu import checked
from nibbleflow.settings import cache_folder

PACKAGE = Path(__file__).parent


@cache
def _wgmma_overloads() -> bytes:
    """Generate wgmma.cuh. The instruction names each accumulator, so every width needs its own overloads.

    `wgmma` takes its left operand from registers, and `wgmma_shared` from shared memory.
    """
    overloads = []
    for count in range(4, 129, 4):
        names = [f"%{index}" for index in range(count + 6)]
        accumulators = ", ".join(names[:count])
        instruction = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.bf16.bf16 {{{accumulators}}}"
        outputs = ", ".join(f'"+f"(acc[{index}])' for index in range(count))
        extra = names[count:]
        overloads.append(f"""
template <int TRANSPOSED = 0>
__device__ __forceinline__ void wgmma(float (&acc)[{count}], const u32 (&a)[4], unsigned long long b) {{
  asm volatile("{instruction}, {{{", ".join(extra[:4])}}}, {extra[4]}, 1, 1, 1, {extra[5]};"
               : {outputs} : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(TRANSPOSED));
}}
__device__ __forceinline__ void wgmma_shared(
    float (&acc)[{count}], unsigned long long a, unsigned long long b, int adds) {{
  asm volatile("{{.reg .pred p; setp.ne.u32 p, {extra[2]}, 0;"
               "{instruction}, {extra[0]}, {extra[1]}, p, 1, 1, 0, 0;}}"
               : {outputs} : "l"(a), "l"(b), "r"(adds));
}}""")
    return "".join(overloads).encode()


def compile_cubin(name: str, defines: Mapping[str, int]) -> bytes:
    """Compile `name`.cu for Hopper, or read it from the cache. `defines` become macros, in capitals."""
    (source_path,) = PACKAGE.glob(f"*/{name}.cu")
    source = source_path.read_bytes()
    header_paths = sorted([*PACKAGE.glob("*.cuh"), *source_path.parent.glob("*.cuh")])
    headers = {path.name.encode(): path.read_bytes() for path in header_paths}
    headers[b"wgmma.cuh"] = _wgmma_overloads()
    flags = ["--std=c++17", "-arch=sm_90a"]
    flags += [f"-D{macro.upper()}={value:d}" for macro, value in defines.items()]
    digest = hashlib.sha256(repr((source, headers, flags, nvrtc.nvrtcVersion())).encode()).hexdigest()[:24]
    cache_path = cache_folder() / f"{name}-{digest}.cubin"
    if cache_path.is_file():
        return cache_path.read_bytes()
    file_name = f"{name}.cu".encode()
    program = checked(
        nvrtc.nvrtcCreateProgram(source, file_name, len(headers), list(headers.values()), list(headers))
    )
    status = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])[0]
    if status != 0:
        log = bytes(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        nvrtc.nvrtcGetProgramLog(program, log)
        raise NibbleflowError(f"{name}.cu did not compile:\n{log.decode()}")
    cubin = bytes(checked(nvrtc.nvrtcGetCUBINSize(program)))
    checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    nvrtc.nvrtcDestroyProgram(program)
    cache_path.parent.mkdir(parents=True, exist_ok=True)
    temporary = cache_path.with_name(f".{uuid4().hex}")
    temporary.write_bytes(cubin)
    temporary.replace(cache_path)
    return cubin


@cache
def num_sms() -> int:
    """Return the card's number of SMs, which is the grid of a persistent kernel."""
    return torch.cuda.get_device_properties().multi_processor_count


class CudaKernel:
    """A compiled CUDA kernel, whose function has the name of its source file.

    It is launched with PDL, so it must wait (`griddepcontrol.wait`) for its inputs.
    A source that needs dynamic shared memory says how much in a constant named `shared_bytes`.
    """

    def __init__(self, name: str, defines: Mapping[str, int], threads: int) -> None:
        cubin = compile_cubin(name, defines)
        torch.cuda.current_stream().query()  # gives this thread a CUDA context
        self._module = checked(driver.cuModuleLoadData(cubin))
        self._function = checked(driver.cuModuleGetFunction(self._module, name.encode()))
        pdl = driver.CUlaunchAttribute()
        pdl.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        pdl.value.programmaticStreamSerializationAllowed = 1
        config = driver.CUlaunchConfig()
        self._config = config
        config.blockDimX = threads
        config.blockDimY = 1
        config.blockDimZ = 1
        config.attrs = [pdl]
        config.numAttrs = 1
        status, address, _ = driver.cuModuleGetGlobal(self._module, b"shared_bytes")
        if status != driver.CUresult.CUDA_ERROR_NOT_FOUND:
            size = ctypes.c_int()
            checked(driver.cuMemcpyDtoH(ctypes.addressof(size), address, ctypes.sizeof(size)))
            attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(self._function, attribute, size.value))
            # A busy SM cannot take more from its L1 cache, which would keep the next kernel from starting.
            attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
            checked(driver.cuFuncSetAttribute(self._function, attribute, 100))
            config.sharedMemBytes = size.value

    def launch(
        self, grid: tuple[int, ...], tensors: Sequence[torch.Tensor | None], ints: Sequence[int]
    ) -> None:
        """Launch on the current stream, passing `tensors` as pointers (None is null), then `ints`."""
        config = self._config
        config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1)[:3]
        config.hStream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        values = (*pointers, *ints)
        types = (ctypes.c_void_p,) * len(tensors) + (ctypes.c_int,) * len(ints)
        checked(driver.cuLaunchKernelEx(config, self._function, (values, types), 0))
