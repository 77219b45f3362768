"""The registry behaves alike on a folder and on S3."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nibbleflow.checkpoint.manifest import Manifest, read_manifest
from nibbleflow.checkpoint.verify import verify
from nibbleflow.errors import CheckpointError, NibbleflowError, UnreachableError, UnsupportedError, UsageError
from nibbleflow.files.hashing import FileRecord
from nibbleflow.registry.documents import timestamped_key
from nibbleflow.registry.gc import GarbageCollector
from nibbleflow.registry.locate import locate
from nibbleflow.registry.promotion import promote, rollback
from nibbleflow.registry.registry import Registry
from nibbleflow.registry.storage.location import open_storage
from tests.support.faulty import random_version
from tests.support.models import editing_json, flip_byte
from tests.support.services import cli


def push(store, folder):
    Registry(store).push(folder, "m", manifest := read_manifest(folder))
    return manifest


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_version_comes_back_whole_by_any_name(store, tiny, tmp_path):
    manifest = push(store, tiny(nvfp4=True))
    registry = Registry(store)
    promote(registry, "m", manifest.version, "production", "first")
    registry.pull("m", registry.resolve("m", "production"), tmp_path / "out")
    assert contents(tmp_path / "out") == contents(tiny(nvfp4=True))
    for model in (f"m@{manifest.version}", "m@production", registry.location("m", manifest.version)):
        assert contents(locate(model, store).path) == contents(tiny(nvfp4=True))
    with pytest.raises(NibbleflowError, match="m@staging is not in the store"):
        locate("m@staging", store)


def test_a_flipped_stored_bit_is_caught_and_pushing_again_repairs_it(store, tiny, tmp_path):
    manifest = push(store, tiny(nvfp4=True))
    bad = Path(shutil.copy(tiny(nvfp4=True) / "model.safetensors", tmp_path))
    flip_byte(bad)
    open_storage(store).write(f"models/m/versions/{manifest.version}/model.safetensors", bad.read_bytes())
    with pytest.raises(CheckpointError, match=r"model.safetensors: its content differs"):
        Registry(store).pull("m", manifest, tmp_path / "out")
    assert not list(tmp_path.glob("*out*"))
    Registry(store).pull("m", push(store, tiny(nvfp4=True)), tmp_path / "out")
    open_storage(store).write(f"models/m/versions/{manifest.version}/nibbleflow.json", b"{")
    push(store, tiny(nvfp4=True))
    assert Registry(store).versions("m") == [manifest]


def test_a_push_that_breaks_off_is_no_version(store, tiny, tmp_path):
    folder = shutil.copytree(tiny(nvfp4=True), tmp_path / "model")
    flip_byte(folder / "model.safetensors")  # as if rewritten after it was hashed
    with pytest.raises(CheckpointError, match="changed while"):
        push(store, folder)
    assert Registry(store).versions("m") == []


def add_result(registry, version, outcome, against):
    results = registry.results("m", version)
    name = timestamped_key()
    results.write(name, {"verdict": {"outcome": outcome}, "reload": {"production": against}})
    return f"{results.root}/{name}.json"


def test_promotion_needs_a_pass_against_the_current_version_or_a_reason(store, tiny):
    registry = Registry(store)
    one, two = (push(store, tiny(seed=seed, nvfp4=True)).version for seed in (0, 1))
    first = add_result(registry, one, "pass", None)
    for outcome in ("pass", "inconclusive"):
        add_result(registry, two, outcome, one)
    with pytest.raises(NibbleflowError, match="not a pass"):
        promote(registry, "m", two, "production")
    for version, reason in ((one, None), (one, None), (two, "urgent")):
        promote(registry, "m", version, "production", reason)
    with pytest.raises(NibbleflowError, match=f"has not passed the gate against {two}"):
        promote(registry, "m", one, "production")
    second = add_result(registry, one, "pass", two)
    promote(registry, "m", one, "production")
    moves = [(move.previous, move.version, move.evidence) for move in registry.aliases("m").history()]
    assert moves == [(None, one, first), (one, two, None), (two, one, second)]


def test_rollbacks_go_back_step_by_step_and_gc_keeps_what_they_need(store, tmp_path):
    registry = Registry(store)
    versions = []
    for seed in range(5):
        registry.push(tmp_path / str(seed), "m", manifest := random_version(tmp_path / str(seed), seed))
        versions.append(manifest.version)
    for version in versions[:3]:
        promote(registry, "m", version, "production", "test")
    assert rollback(registry, "m", "production").version == versions[1]
    promote(registry, "m", versions[3], "production", "test")
    registry.upload_draft(tmp_path / "draft", "m", draft := random_version(tmp_path / "draft", 9))

    def removed(keep, days, dry_run):
        return {
            finding.version
            for finding in GarbageCollector(registry, "m", keep, days).run(dry_run)
            if not finding.kept_because
        }

    assert removed(0, 1, dry_run=True) == set() and removed(2, 0, dry_run=True) == {versions[2], versions[4]}
    assert len(registry.versions("m")) == 5 and removed(1, 0, dry_run=False) == set(versions[::2])
    assert rollback(registry, "m", "production").version == versions[1]
    with pytest.raises(NibbleflowError, match=f"{versions[0]} is not in the store"):
        rollback(registry, "m", "production")
    registry.publish("m", draft)
    assert [move.restores for move in registry.aliases("m").history()] == [None, None, None, 2, None, 2]


def test_a_version_that_has_lost_a_file_is_not_promoted(store, tiny):
    version = push(store, tiny(nvfp4=True)).version
    open_storage(store).delete(f"models/m/versions/{version}/tokenizer.json")
    with pytest.raises(CheckpointError, match=r"tokenizer.json: missing"):
        promote(Registry(store), "m", version, "production", "forced")


def test_listing_past_a_thousand_versions(store):
    registry = Registry(store)
    manifests = [
        Manifest(weight_version="w", files={"f": FileRecord(size=0, sha256=str(n), xxh3="")})
        for n in range(1003)
    ]
    with ThreadPoolExecutor(4) as pool:
        keys = (f"models/m/versions/{manifest.version}/nibbleflow.json" for manifest in manifests)
        list(pool.map(registry.storage.write, keys, map(Manifest.to_bytes, manifests)))
    assert registry.versions("m") == sorted(manifests, key=lambda manifest: manifest.version)


@pytest.mark.parametrize("name", ["../up", "a/b", "", ".hidden", "a@b", "x" * 101, "new\nline"])
def test_a_name_cannot_leave_the_store(tiny, tmp_path, name):
    with pytest.raises(UsageError):
        Registry(str(tmp_path)).push(tiny(nvfp4=True), name, read_manifest(tiny(nvfp4=True)))


def test_a_manifest_cannot_leave_its_folder_or_come_from_the_future(tiny, tmp_path):
    folder = shutil.copytree(tiny(nvfp4=True), tmp_path / "model")
    with editing_json(folder / "nibbleflow.json") as manifest:
        manifest["files"]["../escape"] = manifest["files"]["config.json"]
    with pytest.raises(CheckpointError, match="not the name of a file"):
        read_manifest(folder)
    with editing_json(folder / "nibbleflow.json") as manifest:
        manifest["format_version"] = 2
    with pytest.raises(UnsupportedError, match="Upgrade nibbleflow"):
        read_manifest(folder)


def test_a_plain_model_folder_in_a_bucket(bucket, tiny):
    for path in tiny().iterdir():
        bucket.upload_file(str(path), f"team/llama/{path.name}")
    assert contents(verify(locate(f"s3://{bucket.name}/team/llama").path).folder) == contents(tiny())
    with pytest.raises(NibbleflowError, match="NoSuchBucket"):
        Registry("s3://no-such-bucket").names()


def test_an_s3_server_that_is_down_is_a_transient_error(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    with pytest.raises(UnreachableError, match="S3 did not answer"):
        Registry("s3://bucket").names()


def test_the_commands(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("NIBBLEFLOW_STORE", str(tmp_path / "store"))
    version = cli("push", tiny(), "--name", "m", "--json")["version"]
    assert "--force" in cli("promote", f"m@{version}", status=1)
    assert "--reason" in cli("promote", f"m@{version}", "--force", status=2)
    cli("promote", f"m@{version}", "--force", "--reason", "by \x1b[2J\nhand")
    assert cli("history", "m").splitlines()[1].endswith("forced: by  [2J hand")
    assert [(v["version"], v["aliases"]) for v in cli("list", "--json")["versions"]] == [
        (version, ["production"])
    ]
    other = cli("push", tiny(seed=1), "--name", "m", "--json")["version"]
    assert "is at" in cli("promote", f"m@{other}", "--force", "--reason", "x", "--from", "none", status=1)
    cli("promote", f"m@{other}", "--force", "--reason", "x", "--from", version)
    assert cli("rollback", "m", "--json")["version"] == version
    assert [finding["version"] for finding in cli("gc", "--keep-days", 0, "--json")["removed"]] == [other]
    cli("pull", "m@production", tmp_path / "out")
    assert contents(tmp_path / "out").items() > contents(tiny()).items()
