"""Each flow's parameters, which are also the flags of the command that runs it."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from nibbleflow.errors import UsageError
from nibbleflow.evaluate.options import GateOptions, ReserveOptions
from nibbleflow.lifecycle.paths import MODELS, anchor_scorers, rewrite_data_files, rewrite_options
from nibbleflow.options.base import REQUIRED, CommandLineForm, Options, declared_options, option, overrides
from nibbleflow.options.common import (
    AliasOptions,
    DeviceOptions,
    LaunchOptions,
    ModelOptions,
    ReferenceOptions,
    StoreOptions,
)
from nibbleflow.quantize.options import FP8_SHARE_HELP, RECIPE_HELP, QuantizeOptions, Recipe
from nibbleflow.registry.names import check_alias, check_name
from nibbleflow.settings import PRODUCTION

NAME_HELP = "The store keeps the model under this name."
AUTO_SHARE = "auto"
FP8_SHARES = (0.0, 0.05, 0.1, 0.2, 0.3, 0.42)  # that auto tries; the last stays under 6 bits a weight
# What a nightly run or a rollout may ask or judge differently from the release.
OVERRIDABLE = ("dataset", "scorer", "shots", "num_shots", "max_new_tokens", "margin", "max_kl")
AS_RELEASED = "as in the release"


def _read_share(share: float | str) -> float | str:
    if share == AUTO_SHARE:
        return share
    try:
        number = float(share)
    except ValueError:
        raise UsageError(f"fp8_share must be a number or {AUTO_SHARE}, not {share!r}.") from None
    declared_options(QuantizeOptions)["fp8_share"].check(number)
    return number


def _absolute_if_found(where: str) -> str:
    is_found = os.path.exists(os.path.expanduser(where))  # noqa: PTH110, PTH111
    return str(Path(where).expanduser().absolute()) if is_found else where


def _join_recipes(names: list[str] | None) -> str:
    return ",".join(names or [QuantizeOptions.recipe])


@dataclass(frozen=True, kw_only=True)
class SourceOptions(ModelOptions):
    """A model, which may be a LoRA adapter or a trainer's output folder."""

    base_model: str | None = option(
        None, "Merge a LoRA adapter into this model.", default_text="the one that the adapter names"
    )


@dataclass(frozen=True, kw_only=True)
class ReleaseOptions(
    LaunchOptions, GateOptions, ReserveOptions, QuantizeOptions, AliasOptions, SourceOptions
):
    """The release flow's parameters. A result stores them, so that later flows ask the same questions."""

    name: str = option(REQUIRED, NAME_HELP)
    recipe: str = option(
        QuantizeOptions.recipe,
        f"{RECIPE_HELP} If you give several, the one with the lowest KL divergence is put forward.",
        default_text=QuantizeOptions.recipe,
        command_line=CommandLineForm(list[str] | None, None, _join_recipes),
    )
    fp8_share: float | str = option(  # type: ignore[assignment]
        QuantizeOptions.fp8_share,
        f"{FP8_SHARE_HELP} {AUTO_SHARE} takes the smallest share that is likely to pass.",
        command_line=CommandLineForm(str, "0", _read_share),
    )
    quantize_on: str | None = option(
        None, "Let this Prefect deployment quantize, such as quantize/default.", default_text="this worker"
    )
    evaluate_on: str | None = option(
        None, "Let this Prefect deployment evaluate, such as evaluate/default.", default_text="this worker"
    )
    candidate: str | None = option(
        None, "Judge this checkpoint, which another tool quantized, instead of making one."
    )
    promote: bool = option(
        True, "Move the alias if the candidate passes. With --no-promote it is only judged and stored."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_name(self.name)
        check_alias(self.alias)
        object.__setattr__(self, "fp8_share", _read_share(self.fp8_share))
        if self.candidate is not None:
            self._refuse_quantization_options()
        if len(self.recipes) > 1 and self.fidelity_texts == 0:
            raise UsageError("The best of several recipes is chosen by KL, which needs fidelity texts.")
        if len(self.recipes) > 1 and self.has_logged_suites:
            raise UsageError("A log of lm-eval's is that of one candidate, so give one --recipe.")
        if self.emulate_w4a4 and (self.weight_only or "W4A16" in self.recipe):
            raise UsageError(
                "4-bit activations are emulated from the scales that a weight-only recipe leaves out."
            )
        self._make_paths_absolute()

    @property
    def recipes(self) -> list[Recipe]:
        """List the recipes to try, each once. Under `auto` they have the largest FP8 share."""
        names = dict.fromkeys(name.strip() for name in self.recipe.split(","))
        share = FP8_SHARES[-1] if self.fp8_share == AUTO_SHARE else float(self.fp8_share)
        return [self.recipe_named(name, share) for name in names]

    def on_own_engine(self, emulate_w4a4: bool) -> Self:
        """Return the options for measuring KL on nibbleflow's own engine, whichever judges the release."""
        engine = "auto" if self.launches_peer else self.engine
        return replace(self, engine=engine, engine_python=None, engine_arg=None, emulate_w4a4=emulate_w4a4)

    def _refuse_quantization_options(self) -> None:
        declared = declared_options(ReleaseOptions)
        names = [*declared_options(QuantizeOptions), "quantize_on"]
        if given := [name for name in names if getattr(self, name) not in (declared[name].default, [])]:
            flags = ", ".join("--" + name.replace("_", "-") for name in given)
            raise UsageError(f"With --candidate nothing is quantized, so leave out {flags}.")

    def _make_paths_absolute(self) -> None:
        """Anchor local paths, because a nightly run repeats them from another working folder."""
        values = rewrite_options(self.to_values(), (*MODELS, "cache_dir"), _absolute_if_found)
        values = anchor_scorers(rewrite_data_files(values, _absolute_if_found), Path())
        for name, value in values.items():
            object.__setattr__(self, name, value)


@dataclass(frozen=True, kw_only=True)
class StageOptions(Options):
    """The parameters with which the release flow starts one of its stages on another worker."""

    store: str = option(REQUIRED, "Read the job from this store.")
    name: str = option(REQUIRED, NAME_HELP)
    job: str = option(REQUIRED, "Do the job whose record has this name.")


@dataclass(frozen=True, kw_only=True)
class PromoteOptions(AliasOptions, ReferenceOptions):
    """The promote flow's parameters."""

    force: bool = option(
        False, "Promote the version even if it has not passed the gate. This needs --reason."
    )
    reason: str | None = option(None, "Say why you force the promotion. The history keeps the reason.")
    only_from: str | None = option(
        None,
        "Move the alias only if it is at this version now. `none` means that it is not set.",
        flags=("--from",),
    )


@dataclass(frozen=True, kw_only=True)
class NoticeOptions(StoreOptions):
    """Which store is watched, and who hears of a bad night."""

    notify: str | None = option(
        None,
        "Report a bad night to this Prefect notification block, given as TYPE/NAME.",
        default_text="$NIBBLEFLOW_NOTIFY",
    )


@dataclass(frozen=True, kw_only=True)
class NightlyOptions(DeviceOptions, NoticeOptions):
    """The nightly flow's parameters."""

    name: str | None = option(
        None,
        "Check the model that has this name in the store.",
        default_text="every model that has the alias",
        argument="[NAME]",
    )
    alias: str = option(PRODUCTION, "Check the version that this alias points to.")
    release_upstream: bool = option(
        True, "Release the model again if its source has changed since the last release."
    )
    accept: bool = option(False, "Compare later nights with this one, even if it is a regression.")
    overrides: dict[str, Any] = overrides(
        ReleaseOptions,
        *OVERRIDABLE,
        "num_questions",
        "tp_size",
        "engine",
        "engine_python",
        "engine_arg",
        default_text=AS_RELEASED,
    )
