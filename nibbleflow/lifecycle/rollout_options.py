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
        "The engines, ours or SGLang. The first that is not on the version yet is the canary.",
        argument="URL...",
    )
    shared_folder: str | None = option(
        None, "For SGLang: a folder to pull the version into, which its hosts can see."
    )
    server_folder: str | None = option(None, "That folder's path on those hosts, if it differs.")
    num_questions: int = option(50, "Number of questions that the canary is asked.", ge=1)
    allow_unsafe_reload: bool = option(
        False, "Reload an SGLang even if that is not known to be safe. It may die, and need a restart."
    )
    overrides: dict[str, Any] = overrides(ReleaseOptions, *OVERRIDABLE, default_text=AS_RELEASED)
