"""What earlier releases offered is still offered. The records are never rewritten: a release adds one."""

import json
from pathlib import Path

import pytest

from tests.compatibility.surface import describe_surface, differences
from tests.support.engine import ONE_SERVER

RELEASES = ["0.3"]
FLAG = {"type": "choice", "choices": ["a", "b"], "default": "a"}


@ONE_SERVER
def test_nothing_public_is_removed_or_changed(http, tiny, tmp_path):
    current = describe_surface(http, tiny("qwen2"), tmp_path)
    for release in RELEASES:
        recorded = json.loads((Path(__file__).with_name("fixtures") / f"surface-{release}.json").read_text())
        problems = differences(recorded, current)
        assert not problems, "\n".join([f"Since {release}:", *problems])


@pytest.mark.parametrize(
    ("current", "is_compatible"),
    [
        ({"--flag": FLAG, "--new": FLAG}, True),
        ({"--flag": FLAG | {"choices": ["c", "b", "a"]}}, True),
        ({"--flag": FLAG | {"synonyms": ["--new"]}}, True),
        ({"--renamed": FLAG}, False),
        ({"--flag": FLAG | {"choices": ["a"]}}, False),
        ({"--flag": FLAG | {"default": "b"}}, False),
        ({"--flag": FLAG | {"required": True}}, False),
        ({"--flag": {"type": "choice", "choices": ["a", "b"]}}, False),
    ],
)
def test_only_additions_are_compatible(current, is_compatible):
    assert (not differences({"--flag": FLAG}, current)) == is_compatible
