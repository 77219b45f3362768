"""Reads the text model inside a multimodal wrapper. The towers for images and sound are never loaded."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from nibbleflow.models.architecture import Architecture, refuse_if_used, require_causal
from nibbleflow.models.parameters import HEAD

TEXT_ROOT = "model.language_model."  # where transformers' model has the text model
NESTED_ROOT = "language_model."  # where some checkpoints have a whole causal model, with its head
TOWERS = r"(model\.)?\w*(vision|visual|audio|projector)\w*\..*"
Reader = Callable[[dict[str, Any]], Architecture]


class _Config(BaseModel):
    text_config: dict[str, Any] | None = None
    tie_word_embeddings: bool | None = None


def wrapped(
    read_text: Reader,
    text_types: tuple[str, ...],
    is_tied: bool,
    is_nested: bool = False,
    moves: tuple[tuple[str, str], ...] = (),
) -> Reader:
    """Return the reader of a wrapper, given that of the text models which it may hold.

    `is_tied` says whether its head is tied by default, and `moves` lists other prefixes that it may have.
    """

    def read(config: dict[str, Any]) -> Architecture:
        parsed = _Config.model_validate(config)
        text_config = parsed.text_config or {}
        text_type = text_config.get("model_type") or text_types[0]
        refuse_if_used({f"a text model of type {text_type!r}": text_type not in text_types})
        require_causal(text_config)
        model = read_text(text_config)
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
            moves=((root, TEXT_ROOT), (NESTED_ROOT + HEAD, HEAD), *moves) if is_nested else moves,
        )
        return replace(
            model,
            tied_head=is_tied if parsed.tie_word_embeddings is None else parsed.tie_word_embeddings,
            norm=replace(model.norm, module=moved(model.norm.module)),
            names=names,
            has_towers=True,
        )

    return read
