"""One command from an LLM checkpoint to a proven NVFP4 model in production."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nibbleflow.errors import NibbleflowError, RestartNeededError, UnreachableError
from nibbleflow.version import __version__ as __version__

if TYPE_CHECKING:
    from nibbleflow.client.engine_client import EngineClient

__all__ = ["EngineClient", "NibbleflowError", "RestartNeededError", "UnreachableError"]


def __getattr__(name: str) -> Any:
    if name == "EngineClient":  # on first use, so that the command line starts without httpx
        return import_module("nibbleflow.client.engine_client").EngineClient
    raise AttributeError(f"module 'nibbleflow' has no attribute {name!r}")
