"""Puts a model card into a repository's README, and keeps what its owner wrote there."""

import json
import re
from typing import Any

import yaml

from nibbleflow.errors import NibbleflowError

README = "README.md"
FRONT_MATTER = re.compile(r"\ufeff?\s*---[ \t]*\r?\n(.*?)^---[ \t]*(?:\r?\n|\Z)", re.DOTALL | re.MULTILINE)
START = "<!-- nibbleflow publish rewrites from here. Its metadata, format 1: "
END = "<!-- nibbleflow publish rewrites up to here. -->"
CARD = re.compile(rf"^{re.escape(START)}(\{{[^\n]*\}}) -->.*?^{re.escape(END)}", re.DOTALL | re.MULTILINE)
LICENCE_KEYS = ("license", "license_name", "license_link")
# Where the owner has set the first key of a group, the card sets none of that group.
KEY_GROUPS = (LICENCE_KEYS, ("base_model", "base_model_relation"))


def split_readme(readme: str, where: str) -> tuple[dict[str, Any], str]:
    """Return a README's YAML metadata and the text after it. `where` is for messages."""
    found = FRONT_MATTER.match(readme)
    if not found:
        return {}, readme
    try:
        metadata = yaml.safe_load(found[1]) or {}
    except yaml.YAMLError:
        metadata = None
    if not isinstance(metadata, dict):
        raise NibbleflowError(f"The metadata at the top of {where} is not a YAML mapping.")
    return metadata, readme[found.end() :]


def with_card(readme: str, where: str, metadata: dict[str, Any], card: str, licence: str | None) -> str:
    """Add a card to a README, in place of any earlier one.

    Metadata that the owner has added or changed wins over `metadata`, and `licence` wins over both.
    """
    existing, text = split_readme(readme, where)
    earlier = CARD.search(text)
    written = _written_metadata(earlier[1], where) if earlier else {}
    owners = {key: value for key, value in existing.items() if written.get(key) != value}
    for group in KEY_GROUPS:
        if group[0] in owners:
            metadata = {key: value for key, value in metadata.items() if key not in group}
    merged = metadata | owners
    if licence and licence != merged.get("license"):
        merged = {key: value for key, value in merged.items() if key not in LICENCE_KEYS}
        merged["license"] = licence
    # The record tells the next publish which metadata is the owner's. No value may end the comment.
    record = json.dumps(metadata, sort_keys=True).replace(">", "\\u003e")
    block = f"{START}{record} -->\n\n{card}\n{END}"
    if earlier:
        text = text[: earlier.start()] + block + text[earlier.end() :]
    else:
        text = f"{text.rstrip()}\n\n{block}\n"
    return f"---\n{yaml.safe_dump(merged, allow_unicode=True)}---\n\n{text.lstrip()}"


def _written_metadata(record: str, where: str) -> dict[str, Any]:
    try:
        return json.loads(record)
    except json.JSONDecodeError:
        raise NibbleflowError(
            f"The comment that begins the card in {where} is damaged. Delete the card."
        ) from None
