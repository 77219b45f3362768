"""Sets of options that several commands take whole."""

import inspect
from collections.abc import Callable
from enum import Enum, StrEnum
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from nibbleflow import settings
from nibbleflow.cli import options

Values = dict[str, Any]
Command = Callable[..., None]


class ProtocolName(StrEnum):
    completion = "completion"
    chat = "chat"
    sglang = "sglang"


def takes(**groups: Command) -> Callable[[Command], Command]:
    """Gives a command each group's options, and hands it their values as one dictionary of that name."""
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**given: Any) -> None:
            gathered = {name: {key: _plain(given.pop(key)) for key in keys} for name, keys in members.items()}
            command(**given, **gathered)

        own = [entry for entry in inspect.signature(command).parameters.values() if entry.name not in groups]
        every = [*own, *(entry for group in members.values() for entry in group.values())]
        run.__signature__ = inspect.Signature([e.replace(kind=e.KEYWORD_ONLY) for e in every])  # type: ignore[attr-defined]
        run.__annotations__ = {entry.name: entry.annotation for entry in every}
        return run

    return decorate


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, Enum) else str(value) if isinstance(value, Path) else value


def _exam(text: str, default: str | bool = True, *flags: str) -> Any:
    return Option(*flags, help=text, show_default=default, rich_help_panel="Evaluation")


def _gate(text: str) -> Any:
    return Option(help=text, rich_help_panel="Gate")


def task(
    dataset: Annotated[
        str, _exam("gsm8k, gsm8k-platinum, word-problems or a file.")
    ] = settings.DEFAULT_DATASET,
    shots: Annotated[str | None, _exam("A file of worked examples.", "GSM8K's train split")] = None,
    num_shots: Annotated[int | None, _exam("Worked examples in each prompt.", "8")] = None,
    num_questions: Annotated[int | None, _exam("Ask only the first so many.", "all")] = None,
    max_new_tokens: Annotated[int | None, _exam("The longest answer.", "512; 4096 with --thinking")] = None,
    protocol: Annotated[ProtocolName | None, _exam("How to ask and score.", "completion")] = None,
    thinking: Annotated[bool | None, _exam("Switch a chat template's thinking.", "the template's")] = None,
    temperature: Annotated[float, _exam("0 is greedy.")] = 0,
    top_p: Annotated[float, _exam("For sampling.")] = 1,
    top_k: Annotated[int | None, _exam("For sampling.", "all")] = None,
    seed: Annotated[int, _exam("For sampling.")] = 0,
    trials: Annotated[int, _exam("Samples of each question.")] = 1,
    fidelity_texts: Annotated[
        int | None, _exam("Texts of each kind to measure KL on; 0 for none.", "up to 24")
    ] = None,
    other_text: Annotated[str | None, _exam("A file of passages to measure KL on.", "built-in")] = None,
) -> None: ...


def gate(
    margin: Annotated[
        float, _gate("Points of accuracy that the candidate may lose.")
    ] = settings.DEFAULT_MARGIN,
    confidence: Annotated[float, _gate("Of the one-sided bounds.")] = settings.DEFAULT_CONFIDENCE,
    max_kl: Annotated[
        float, _gate("The largest KL divergence on each kind of text.")
    ] = settings.DEFAULT_MAX_KL,
    max_truncated: Annotated[
        float, _gate("Points by which the share of cut-off answers may rise.")
    ] = settings.DEFAULT_MAX_TRUNCATED,
) -> None: ...


def place(
    device: options.Device = options.DeviceName.auto,
    tp_size: options.Ranks = 1,
    emulate_w4a4: options.EmulateW4A4 = False,
    revision: options.Revision = None,
    cache_dir: options.CacheDir = None,
    offline: options.Offline = False,
    store: options.Store = None,
) -> None:
    """Where a model is found, and how it is run."""


def server(
    api_key: Annotated[
        str | None, Option(envvar="NIBBLEFLOW_API_KEY", help="For a server's URL.", rich_help_panel="Server")
    ] = None,
    served_model: Annotated[
        str | None, Option(help="Which of a server's models.", rich_help_panel="Server")
    ] = None,
    parallel: Annotated[
        int | None,
        Option(
            min=1, max=8192, help="Questions at once.", show_default="2048 or 256", rich_help_panel="Server"
        ),
    ] = None,
) -> None: ...


def like_release(text: str) -> Any:
    return _exam(text, "as in the release")


def as_released(
    dataset: Annotated[str | None, like_release("gsm8k, gsm8k-platinum, word-problems or a file.")] = None,
    shots: Annotated[str | None, like_release("A file of worked examples.")] = None,
    num_shots: Annotated[int | None, like_release("Worked examples in each prompt.")] = None,
    max_new_tokens: Annotated[int | None, like_release("The longest answer.")] = None,
    margin: Annotated[float | None, like_release("Points of accuracy that may be lost.")] = None,
    max_kl: Annotated[float | None, like_release("The largest KL divergence.")] = None,
) -> None: ...
