"""The rollout flow's parameters, which are also the flags of its command."""

from dataclasses import dataclass
from typing import Any

from nibbleflow.lifecycle.options import AS_RELEASED, OVERRIDABLE, ReleaseOptions
from nibbleflow.options.base import REQUIRED, option, overrides
from nibbleflow.options.common import ReferenceOptions


@dataclass(frozen=True, kw_only=True)
class RolloutOptions(ReferenceOptions):
    """The rollout flow's parameters."""

    urls: list[str] = option(
        REQUIRED,
        "The URLs of the nibbleflow or SGLang servers. "
        "The first one that does not serve the version yet is the canary.",
        argument="URL...",
    )
    shared_folder: str | None = option(
        None, "Copy the version into this folder, from which SGLang's hosts can read it."
    )
    server_folder: str | None = option(
        None, "The path under which SGLang's hosts see the shared folder.", default_text="the same path"
    )
    num_questions: int = option(50, "Test the canary with this many questions.", ge=1)
    allow_unsafe_reload: bool = option(
        False, "Reload SGLang even with quantized weights, which can crash it and force a restart."
    )
    overrides: dict[str, Any] = overrides(ReleaseOptions, *OVERRIDABLE, default_text=AS_RELEASED)
