"""Each flow's parameters, which are also the flags of the command that runs it."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from nibbleflow.errors import UsageError
from nibbleflow.evaluate.options import (
    AUTO_RESERVE,
    GSM8K_TRAIN,
    NAMED_SETS,
    NO_RESERVE,
    GateOptions,
    ReserveOptions,
)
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

NAME_HELP = "The model's name in the store."
INPUT_FILES = ("calibration", "dataset", "shots", "other_text", "reserve")
INPUT_NAMES = {"dataset": NAMED_SETS, "reserve": (AUTO_RESERVE, NO_RESERVE, GSM8K_TRAIN)}  # that are no files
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


def _join_recipes(names: list[str] | None) -> str:
    return ",".join(names or [QuantizeOptions.recipe])


@dataclass(frozen=True, kw_only=True)
class SourceOptions(ModelOptions):
    """A model, which may be a LoRA adapter or a trainer's output folder."""

    base_model: str | None = option(
        None, "The model into which a LoRA adapter is merged.", default_text="the one that the adapter names"
    )


@dataclass(frozen=True, kw_only=True)
class ReleaseOptions(
    LaunchOptions, GateOptions, ReserveOptions, QuantizeOptions, AliasOptions, SourceOptions
):
    """The release flow's parameters. A result stores them, so that later flows ask the same questions."""

    name: str = option(REQUIRED, NAME_HELP)
    recipe: str = option(
        QuantizeOptions.recipe,
        f"{RECIPE_HELP} Of several, separated by commas, the best is put forward.",
        default_text=QuantizeOptions.recipe,
        command_line=CommandLineForm(list[str] | None, None, _join_recipes),
    )
    fp8_share: float | str = option(  # type: ignore[assignment]
        QuantizeOptions.fp8_share,
        f"{FP8_SHARE_HELP} {AUTO_SHARE} takes the smallest share that is likely to pass.",
        command_line=CommandLineForm(str, "0", _read_share),
    )
    quantize_on: str | None = option(
        None, "A deployment that quantizes, such as quantize/default.", default_text="this worker"
    )
    evaluate_on: str | None = option(
        None, "A deployment that evaluates, such as evaluate/default.", default_text="this worker"
    )
    candidate: str | None = option(
        None, "A checkpoint that another tool quantized, which is judged instead of making one."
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
        for name in ("model", "base_model", "candidate", "cache_dir", *INPUT_FILES):
            where = getattr(self, name)
            if not where or where in INPUT_NAMES.get(name, ()):
                continue
            if os.path.exists(os.path.expanduser(where)):  # noqa: PTH110, PTH111
                object.__setattr__(self, name, str(Path(where).expanduser().absolute()))


@dataclass(frozen=True, kw_only=True)
class StageOptions(Options):
    """The parameters with which the release flow starts one of its stages on another worker."""

    store: str = option(REQUIRED, "The store that holds the job.")
    name: str = option(REQUIRED, NAME_HELP)
    job: str = option(REQUIRED, "The name of the job's record, which says what to do.")


@dataclass(frozen=True, kw_only=True)
class PromoteOptions(AliasOptions, ReferenceOptions):
    """The promote flow's parameters."""

    force: bool = option(False, "Promote even without a passing result.")
    reason: str | None = option(None, "Why the promotion is forced. It is kept in the history.")
    only_from: str | None = option(
        None, "Move the alias only if it is at this version, or at `none`.", flags=("--from",)
    )


@dataclass(frozen=True, kw_only=True)
class NoticeOptions(StoreOptions):
    """Which store is watched, and who hears of a bad night."""

    notify: str | None = option(
        None, "A Prefect notification block, as TYPE/NAME.", default_text="$NIBBLEFLOW_NOTIFY"
    )


@dataclass(frozen=True, kw_only=True)
class NightlyOptions(DeviceOptions, NoticeOptions):
    """The nightly flow's parameters."""

    name: str | None = option(
        None, NAME_HELP, default_text="every model that has the alias", argument="[NAME]"
    )
    alias: str = option(PRODUCTION, "The alias to watch.")
    release_upstream: bool = option(True, "Release the source if it has changed.")
    accept: bool = option(False, "Take tonight as the new normal, even if it is a regression.")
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
