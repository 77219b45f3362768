"""Stores that earlier releases wrote. The fixtures are never rewritten: a new format adds one."""

import json
import shutil
import tarfile
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel

from nibbleflow.checkpoint.manifest import Manifest
from nibbleflow.checkpoint.verify import verify
from nibbleflow.evaluate.evaluation import Evaluation
from nibbleflow.evaluate.nights import Night
from nibbleflow.evaluate.results import RepairStep, Result
from nibbleflow.evaluate.task import load_task
from nibbleflow.lifecycle.as_released import options_as_released
from nibbleflow.lifecycle.records import Job, Source
from nibbleflow.options.common import HubOptions
from nibbleflow.quantize.report import read_report
from nibbleflow.registry.aliases import Move
from nibbleflow.registry.catalog import StoredHeadline
from nibbleflow.registry.gc import GarbageCollector
from nibbleflow.registry.inputs import store_input_files
from nibbleflow.registry.promotion import promote, rollback
from nibbleflow.registry.registry import Registry
from tests.support.questions import sums, write_jsonl


class SourceMark(BaseModel):
    """Says that a source was judged for an alias. nibbleflow reads only its name."""

    format_version: Literal[1]
    version: str
    result: str


KINDS = {
    "aliases": Move,
    "builds": Manifest,
    "evaluations": Evaluation,
    "jobs": Job,
    "nights/answers": Evaluation,
    "nights": Night,
    "results": Result,
    "sources/production": SourceMark,
    "sources": Source,
}


def holds(whole, part):
    if isinstance(part, dict):
        return all(name in whole and holds(whole[name], value) for name, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def unpack(release, folder):
    with tarfile.open(Path(__file__).with_name("fixtures") / f"store-{release}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return Registry(str(folder))


@pytest.mark.parametrize("release", ["0.1", "0.2", "0.3", "0.4"])
def test_an_old_store_opens_whole(tmp_path, release):
    registry = unpack(release, tmp_path / "store")
    root = tmp_path / "store/models/tiny"
    for path in set(root.rglob("*.json")) - set(root.glob("versions/*/*")):
        kind = next(kind for folder, kind in KINDS.items() if path.is_relative_to(root / folder))
        assert holds(
            kind.model_validate_json(path.read_bytes()).model_dump(mode="json"), json.loads(path.read_bytes())
        )
    for manifest in registry.versions("tiny"):
        registry.pull("tiny", manifest, out := tmp_path / manifest.version)
        assert "NVFP4" in verify(out).description.format
        assert manifest.provenance.export or read_report(out).tensors
    production = registry.resolve("tiny", "production")
    assert promote(registry, "tiny", production.version, "staging").evidence
    kept = registry.results("tiny", production.version)
    result = kept.require(kept.names()[0], Result)
    # The questions of the 0.4 store were in a file outside it.
    dataset = str(write_jsonl(tmp_path / "q.jsonl", sums(0, 6))) if release == "0.4" else None
    options = options_as_released(result, {"name": "tiny", "dataset": dataset})
    assert load_task(options, HubOptions()).conditions == result.candidate.conditions
    assert {
        found.version for found in GarbageCollector(registry, "tiny", 0, 0).run(False) if found.kept_because
    } == {production.version}


def test_an_old_stores_jobs_and_marks_lead_to_what_they_name(tmp_path):
    registry = unpack("0.3", tmp_path / "store")
    jobs = registry.documents("tiny", "jobs")
    quantized, evaluated = [jobs.require(name, Job) for name in jobs.names()]
    assert quantized.result is None
    assert quantized.candidates == evaluated.candidates
    version, result_name = evaluated.result
    assert registry.results("tiny", version).require(result_name, Result).rivals

    # The job's source and calibration file were put into the store for the other worker.
    source = registry.resolve("tiny.source", "latest")
    assert evaluated.plan.model == f"tiny.source@{source.version}"
    registry.pull("tiny.source", source, tmp_path / "source")
    verify(tmp_path / "source")
    calibration = tmp_path / "store" / Path(evaluated.plan.calibration).relative_to("/tmp/example/store")
    original = shutil.copy(calibration, tmp_path)
    assert registry.storage.url(store_input_files(registry, "tiny", [original])[original]) == str(calibration)

    marks = registry.documents("tiny", "sources/production")
    assert marks.names() == [source.version]
    mark = marks.require(source.version, SourceMark)
    assert (
        registry.results("tiny", mark.version).require(mark.result, Result).source_version == source.version
    )


def test_an_old_store_says_where_an_adapter_and_a_given_candidate_came_from(tmp_path):
    registry = unpack("0.4", tmp_path / "store")
    merged, given = [
        registry.resolve("tiny", move.version).provenance for move in registry.aliases("tiny").history()
    ]
    assert [label for label, _ in merged.lineage.rows()] == ["Adapter", "Merged into"]
    assert given.export.producer == "ModelOpt 0.49.0"


@pytest.mark.parametrize(
    ("file", "kind"),
    [("repair-step-1.json", RepairStep), ("headline-1.json", StoredHeadline), ("result-3.json", Result)],
)
def test_a_single_stored_record_opens_whole(file, kind):
    content = (Path(__file__).with_name("fixtures") / file).read_bytes()
    assert holds(kind.model_validate_json(content).model_dump(mode="json"), json.loads(content))


def test_a_rollback_continues_an_old_history(tmp_path):
    registry = unpack("0.3", tmp_path / "store")
    first, second, forced, undone = registry.aliases("tiny").history()
    assert forced.evidence is None
    assert (undone.restores, undone.version) == (second.number, second.version)
    assert rollback(registry, "tiny", "production", "a test").version == first.version
