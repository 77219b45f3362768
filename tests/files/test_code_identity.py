"""Stored work is reused only by the code that made it, whatever `__version__` says."""

import shutil
from importlib import metadata

import pytest

from nibbleflow.evaluate.task import EvalTask
from nibbleflow.files import code_identity
from nibbleflow.lifecycle.builds import Build
from nibbleflow.lifecycle.model_under_test import ModelUnderTest
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.lifecycle.records import Source
from nibbleflow.quantize.calibration import load_calibration

OPTIONS = ReleaseOptions(model="m", name="m", device="cpu", calibration_tokens=100)
SOURCE = Source(model="m", commit=None, version="0" * 12, weight_version="w", size=1)


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Have a copy of the package hashed in its place."""
    copy = shutil.copytree(
        code_identity.PACKAGE, tmp_path / "nibbleflow", ignore=shutil.ignore_patterns("__pycache__")
    )
    monkeypatch.setattr(code_identity, "PACKAGE", copy)
    yield copy
    code_identity._identity.cache_clear()


def reuse_keys():
    code_identity._identity.cache_clear()
    calibration = load_calibration(OPTIONS.calibration, OPTIONS.calibration_tokens, OPTIONS)
    return {
        "candidate": Build("store", "m", SOURCE, OPTIONS.recipes[0], calibration).key,
        "evaluation": ModelUnderTest.from_source(SOURCE).evaluation_key(OPTIONS, EvalTask("q", [], [])),
    }


def changed_since(before):
    return {kind for kind, key in reuse_keys().items() if key != before[kind]}


@pytest.mark.parametrize(
    ("file", "made_again"),
    [
        ("quantize/recipes/gptq.py", {"candidate"}),
        ("evaluate/scorers/number.py", {"evaluation"}),
        ("engine/sampler.py", {"evaluation"}),
        ("formats/nvfp4.py", {"candidate", "evaluation"}),
        ("cli/main.py", set()),
    ],
)
def test_a_change_of_code_changes_the_keys_that_it_bears_on(package, file, made_again):
    before = reuse_keys()
    (package / file).write_text((package / file).read_text() + "CHANGED = True\n")
    assert changed_since(before) == made_again


def test_so_does_another_release_of_a_library(package, monkeypatch):
    before = reuse_keys()
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "0.1" if name == "torch" else version(name))
    assert changed_since(before) == {"candidate", "evaluation"}
