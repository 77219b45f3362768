"""Reads the text model inside a multimodal wrapper. The towers for images and sound are never loaded."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from nibbleflow.models.architecture import Architecture
from nibbleflow.models.parameters import HEAD

TEXT_ROOT = "model.language_model."  # where transformers' model has the text model
NESTED_ROOT = "language_model."  # where some checkpoints have a whole causal model, with its head
TOWERS = r"(model\.)?\w*(vision|visual|audio|projector)\w*\..*"
Reader = Callable[[dict[str, Any]], Architecture]


class _Config(BaseModel):
    text_config: dict[str, Any] | None = None
    tie_word_embeddings: bool | None = None


def wrapped(
    read_text: Reader, is_tied: bool, is_nested: bool = False, renames: tuple[tuple[str, str], ...] = ()
) -> Reader:
    """Return the reader of a wrapper, given its text model's and whether its head is tied by default."""

    def read(config: dict[str, Any]) -> Architecture:
        parsed = _Config.model_validate(config)
        model = read_text(parsed.text_config or {})
        root = f"{NESTED_ROOT}model." if is_nested else TEXT_ROOT
        names = model.names

        def moved(module: str) -> str:
            return root + module.removeprefix("model.")

        names = replace(
            names,
            embedding=moved(names.embedding),
            layer=moved(names.layer),
            head=NESTED_ROOT + HEAD if is_nested else HEAD,
            ignored=f"{names.ignored}|{TOWERS}",
            renames=renames,
            moves=((root, TEXT_ROOT), (NESTED_ROOT + HEAD, HEAD)) if is_nested else (),
        )
        return replace(
            model,
            tied_head=is_tied if parsed.tie_word_embeddings is None else parsed.tie_word_embeddings,
            norm=replace(model.norm, module=moved(model.norm.module)),
            names=names,
            has_towers=True,
        )

    return read
