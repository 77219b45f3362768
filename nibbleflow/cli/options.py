"""Arguments that several commands share."""

import os
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

if TYPE_CHECKING:
    from nibbleflow.files.hub import HubOptions

HUB, WEIGHTS = "Hub", "Quantization"


class DeviceName(StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


MODEL_HELP = "A hub id, a folder, an s3:// prefix, or NAME@ALIAS or NAME@VERSION in the store."
Model = Annotated[str, Argument(help=MODEL_HELP, show_default=False)]
Name = Annotated[str, Option(help="The model's name in the store.", show_default=False)]
Reference = Annotated[str, Argument(metavar="NAME@REF", help="REF is a version or an alias.")]
Alias = Annotated[str, Option(help="The alias to move.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
Device = Annotated[DeviceName, Option(help="Where to compute.")]
Ranks = Annotated[
    int,
    Option("--tp", "--tp-size", "--tensor-parallel-size", min=1, max=64, help="GPUs that share the model."),
]
EmulateW4A4 = Annotated[
    bool, Option("--emulate-w4a4", help="Round activations to 4 bits too, as Blackwell serves them.")
]
Store = Annotated[
    str | None,
    Option(help="A folder or s3://BUCKET/PREFIX.", show_default="$NIBBLEFLOW_STORE or ~/.nibbleflow/store"),
]

Revision = Annotated[str | None, Option(help="A branch, tag or commit.", rich_help_panel=HUB)]
CacheDir = Annotated[
    Path | None,
    Option(
        "--cache-dir", "--download-dir", help="The hub cache, if not the standard one.", rich_help_panel=HUB
    ),
]
Offline = Annotated[bool, Option("--offline", help="Use only what is cached.", rich_help_panel=HUB)]
Token = Annotated[
    str | None, Option(help="A hub token, if not HF_TOKEN or the saved login.", rich_help_panel=HUB)
]

Recipe = Annotated[str, Option(help="gptq, search, max, or modelopt:CONFIG.", rich_help_panel=WEIGHTS)]
Calibration = Annotated[
    str | None,
    Option(
        help="A text, JSONL or Parquet file, or hf://datasets/OWNER/NAME.",
        show_default="built-in text",
        rich_help_panel=WEIGHTS,
    ),
]
CalibrationTokens = Annotated[
    int | None, Option(min=1, help="Use only the first so many.", show_default="all", rich_help_panel=WEIGHTS)
]
Exclude = Annotated[
    list[str] | None,
    Option(help="Keep in 16 bits: a module, a glob or re:PATTERN. Repeatable.", rich_help_panel=WEIGHTS),
]
Format = Annotated[str, Option("--format", help="modelopt or compressed-tensors.", rich_help_panel=WEIGHTS)]
WeightOnly = Annotated[
    bool, Option("--weight-only", help="Write no activation scales.", rich_help_panel=WEIGHTS)
]


def use_token(token: str | None) -> None:
    """Through the environment, so that it is never a flow parameter or a child's argument."""
    if token:
        os.environ["HF_TOKEN"] = token


def hub_options(
    revision: str | None, cache_dir: Path | None, offline: bool, token: str | None
) -> "HubOptions":
    from nibbleflow.files.hub import HubOptions

    use_token(token)
    return HubOptions(revision, cache_dir, offline)
