"""The options that most commands and flows have: where models are found, and where they run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from nibbleflow.errors import UsageError
from nibbleflow.options.base import REQUIRED, Options, option
from nibbleflow.options.engine_args import check_engine_args
from nibbleflow.settings import PRODUCTION

Device = Literal["auto", "cpu", "cuda"]
OwnEngine = Literal["auto", "builtin", "reference"]
EngineName = Literal[OwnEngine, "sglang", "vllm"]
ENGINE_HELP = (
    "auto takes the fast built-in engine if it can run the model on this machine, "
    "and otherwise the reference engine, which runs it with transformers."
)
MODEL_HELP = (
    "A model is given as a Hugging Face id, a folder, an s3:// prefix, "
    "or NAME@ALIAS or NAME@VERSION in the store."
)


@dataclass(frozen=True, kw_only=True)
class StoreOptions(Options):
    """Where versions and results are kept."""

    store: str | None = option(
        None,
        "The store that keeps versions and their results. It is a folder or s3://BUCKET/PREFIX.",
        default_text="$NIBBLEFLOW_STORE, or else ~/.nibbleflow/store",
    )


@dataclass(frozen=True, kw_only=True)
class AliasOptions(StoreOptions):
    """An alias in a store."""

    alias: str = option(PRODUCTION, "The alias to move. An alias is a name that points at one version.")


@dataclass(frozen=True, kw_only=True)
class ReferenceOptions(StoreOptions):
    """A version in a store."""

    reference: str = option(
        REQUIRED, "The stored version, given as NAME@VERSION or NAME@ALIAS.", argument="NAME@REF"
    )


@dataclass(frozen=True, kw_only=True)
class HubOptions(Options):
    """How the hub is read. The token comes from HF_TOKEN or the saved login, and so stays out of logs."""

    help_panel = "Hugging Face Hub"

    revision: str | None = option(None, "Use this branch, tag or commit of the model.", default_text="main")
    cache_dir: str | None = option(
        None,
        "Keep downloads in this folder.",
        default_text="the standard Hugging Face cache",
        flags=("--cache-dir", "--download-dir"),
    )
    offline: bool = option(False, "Use only files that are already in the cache, and never contact the hub.")


@dataclass(frozen=True, kw_only=True)
class ModelOptions(HubOptions, StoreOptions):
    """A model, and where to look for it."""

    model: str = option(REQUIRED, f"The model to read. {MODEL_HELP}", argument="MODEL")


@dataclass(frozen=True, kw_only=True)
class DeviceOptions(Options):
    """The kind of device to compute on."""

    device: Device = option("auto", "Compute on this device. auto takes a GPU if there is one.")


@dataclass(frozen=True, kw_only=True)
class ExecutionOptions(DeviceOptions):
    """How an engine runs a model."""

    tp_size: int = option(
        1,
        "Split the model across this many GPUs (tensor parallelism).",
        flags=("--tp", "--tp-size", "--tensor-parallel-size"),
        ge=1,
        le=64,
    )
    emulate_w4a4: bool = option(
        False, "Round the activations to 4 bits as well as the weights, as a Blackwell GPU does."
    )


@dataclass(frozen=True, kw_only=True)
class LaunchOptions(ExecutionOptions):
    """Which engine is launched to evaluate a model."""

    engine: EngineName = option(
        "auto", f"Run the model on this engine. {ENGINE_HELP} sglang and vllm start your own installation."
    )
    engine_python: str | None = option(
        None,
        "Start SGLang or vLLM with this Python interpreter.",
        default_text="the one that runs nibbleflow",
    )
    engine_arg: list[str] | None = option(
        None, "Pass one more argument to SGLang or vLLM. Write it as --engine-arg=ARG, once for each."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.launches_peer and (self.engine_python or self.engine_arg):
            flag = "--engine-python" if self.engine_python else "--engine-arg"
            raise UsageError(f"{flag} is for --engine sglang or vllm, not for --engine {self.engine}.")
        if self.launches_peer and self.emulate_w4a4:
            raise UsageError(
                f"--emulate-w4a4 is for nibbleflow's own engines, not for --engine {self.engine}, "
                "which rounds activations only on a card that computes in 4 bits."
            )
        check_engine_args(self.engine_arg or [])
        if self.engine_python and "/" in self.engine_python:  # a nightly run has another working folder
            object.__setattr__(self, "engine_python", str(Path(self.engine_python).expanduser().absolute()))

    @property
    def launches_peer(self) -> bool:
        """Whether the engine is SGLang or vLLM, and not one of nibbleflow's own."""
        return self.engine not in get_args(OwnEngine)
