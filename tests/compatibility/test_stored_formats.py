"""Stores that earlier releases wrote. The fixtures are never rewritten: a new format adds one."""

import json
import tarfile
from pathlib import Path

import pytest

from nibbleflow.checkpoint.manifest import Manifest
from nibbleflow.checkpoint.verify import verify
from nibbleflow.evaluate.evaluation import Evaluation
from nibbleflow.evaluate.nights import Night
from nibbleflow.evaluate.results import Result
from nibbleflow.evaluate.task import load_task
from nibbleflow.lifecycle.as_released import options_as_released
from nibbleflow.lifecycle.records import Source
from nibbleflow.options.common import HubOptions
from nibbleflow.quantize.report import read_report
from nibbleflow.registry.aliases import Move
from nibbleflow.registry.gc import Collector
from nibbleflow.registry.promotion import promote
from nibbleflow.registry.registry import Registry

KINDS = {
    "aliases": Move,
    "builds": Manifest,
    "evaluations": Evaluation,
    "nights/answers": Evaluation,
    "nights": Night,
    "results": Result,
    "sources": Source,
}


def holds(whole, part):
    if isinstance(part, dict):
        return all(name in whole and holds(whole[name], value) for name, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_an_old_store_opens_whole(tmp_path, release):
    with tarfile.open(Path(__file__).with_name("fixtures") / f"store-{release}.tar.xz") as archive:
        archive.extractall(tmp_path / "store", filter="data")
    registry = Registry(str(tmp_path / "store"))
    root = tmp_path / "store/models/tiny"
    for path in set(root.rglob("*.json")) - set(root.glob("versions/*/*")):
        kind = next(kind for folder, kind in KINDS.items() if path.is_relative_to(root / folder))
        assert holds(
            kind.model_validate_json(path.read_bytes()).model_dump(mode="json"), json.loads(path.read_bytes())
        )
    for manifest in registry.versions("tiny"):
        registry.pull("tiny", manifest, out := tmp_path / manifest.version)
        assert verify(out).description.format == "NVFP4" and read_report(out).tensors
    production = registry.resolve("tiny", "production")
    assert promote(registry, "tiny", production.version, "staging").evidence
    kept = registry.results("tiny", production.version)
    result = kept.require(kept.names()[0], Result)
    assert (
        load_task(options_as_released(result, {"name": "tiny"}), HubOptions()).conditions
        == result.candidate.conditions
    )
    assert {
        found.version for found in Collector(registry, "tiny", 0, 0).run(False) if found.kept_because
    } == {production.version}
