"""One command from an LLM checkpoint to a proven NVFP4 model in production."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nibbleflow.errors import NibbleflowError, RestartNeededError, UnreachableError
from nibbleflow.version import __version__ as __version__

if TYPE_CHECKING:
    from nibbleflow.client.async_client import AsyncEngineClient
    from nibbleflow.client.engine_client import EngineClient
    from nibbleflow.kernels.fp4.fake_quantize import fake_quantize

__all__ = [
    "AsyncEngineClient",
    "EngineClient",
    "NibbleflowError",
    "RestartNeededError",
    "UnreachableError",
    "fake_quantize",
]
# These are imported on first use, so that the command line starts without httpx and torch.
_MODULES = {
    "AsyncEngineClient": "nibbleflow.client.async_client",
    "EngineClient": "nibbleflow.client.engine_client",
    "fake_quantize": "nibbleflow.kernels.fp4.fake_quantize",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(import_module(_MODULES[name]), name)
    raise AttributeError(f"module 'nibbleflow' has no attribute {name!r}")
