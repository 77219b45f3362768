"""One damaged record costs only what it describes."""

import json
from pathlib import Path

import pytest

from nibbleflow.errors import NibbleflowError
from nibbleflow.registry.gc import GarbageCollector
from nibbleflow.registry.inputs import local_file, store_input_files
from nibbleflow.registry.promotion import promote, rollback
from nibbleflow.registry.registry import Registry
from tests.support.faulty import push_versions, random_version
from tests.support.services import cli

MOVES = "models/m/aliases/production"


def cut(registry, key):
    registry.storage.write(key, registry.storage.read(key)[:40])


def promote_each(registry, versions):
    for version in versions:
        promote(registry, "m", version, "production", "a test")


def kept_by_gc(registry, keep=0):
    findings = GarbageCollector(registry, "m", keep, keep_days=0).run(dry_run=False)
    return {finding.version: finding.kept_because for finding in findings if finding.kept_because}


def test_stray_folders_and_a_cut_manifest_cost_list_and_gc_a_warning(store, tmp_path):
    registry = Registry(store)
    damaged, sound = push_versions(registry, tmp_path, 2)
    promote_each(registry, [sound])
    cut(registry, f"models/m/versions/{damaged}/nibbleflow.json")
    for folder in ("models", "models/m/aliases", "models/m/versions", f"models/m/versions/{damaged}"):
        registry.storage.write(f"{folder}/@eaDir/SYNOINDEX", b"x")

    said = cli("list", "--store", store)
    assert "'@eaDir'" in said and f"m@{damaged} is passed over" in said
    assert any(sound in line and "production" in line for line in said.splitlines())
    collected = cli("gc", "--store", store, "--keep-days", 0, "--json")
    assert [finding["version"] for finding in collected["removed"]] == [damaged]
    assert damaged not in registry.storage.folders("models/m/versions")


def test_gc_keeps_a_version_of_a_later_format(tmp_path):
    registry = Registry(str(tmp_path / "store"))
    (version,) = push_versions(registry, tmp_path, 1)
    registry.storage.write(f"models/m/versions/{version}/nibbleflow.json", b'{"format_version": 99}')
    assert registry.versions("m") == []
    assert "cannot be read" in kept_by_gc(registry)[version]


def test_a_forced_promotion_mends_a_cut_last_move(store, tmp_path):
    registry = Registry(store)
    versions = push_versions(registry, tmp_path, 3)
    promote_each(registry, versions[:2])
    cut(registry, f"{MOVES}/00000002.json")

    for refused in (
        lambda: registry.resolve("m", "production"),  # the move before it must not pass for the last
        lambda: rollback(registry, "m", "production"),
        lambda: promote(registry, "m", versions[1], "production"),
        lambda: promote(registry, "m", versions[1], "production", "from where?", only_from=versions[0]),
    ):
        with pytest.raises(NibbleflowError, match=r"00000002.json is damaged.*--force"):
            refused()
    assert kept_by_gc(registry).keys() == set(versions)

    cli("promote", f"m@{versions[1]}", "--store", store, "--force", "--reason", "mended")
    assert registry.resolve("m", "production").version == versions[1]
    assert [move.number for move in registry.aliases("m").history()] == [1, 3]
    assert kept_by_gc(registry, keep=1).keys() == set(versions)  # a rollback would reach the cut move
    assert kept_by_gc(registry).keys() == {versions[1]}


@pytest.mark.parametrize("damage", ["cut", "deleted", "another's copy"])
def test_an_old_damaged_move_stops_only_the_rollback_that_needs_it(tmp_path, damage):
    registry = Registry(str(tmp_path / "store"))
    versions = push_versions(registry, tmp_path, 4)
    promote_each(registry, versions)
    key = f"{MOVES}/00000002.json"
    if damage == "cut":
        cut(registry, key)
    elif damage == "deleted":
        registry.storage.delete(key)
    else:
        registry.storage.write(key, registry.storage.read(f"{MOVES}/00000001.json"))
    assert kept_by_gc(registry, keep=2).keys() == set(versions)
    assert kept_by_gc(registry, keep=1).keys() == set(versions[2:])
    assert rollback(registry, "m", "production").version == versions[2]
    with pytest.raises(NibbleflowError, match=r"00000002.json is (damaged|missing)"):
        rollback(registry, "m", "production")


def test_a_result_of_a_later_format_is_no_pass(tmp_path):
    registry = Registry(str(tmp_path / "store"))
    (version,) = push_versions(registry, tmp_path, 1)
    results = registry.results("m", version)
    passed = {"verdict": {"outcome": "pass"}, "reload": {"production": None}}
    results.write("1", passed | {"format_version": 2})
    results.write("2", passed | {"format_version": 99})
    with pytest.raises(NibbleflowError, match="format version 99"):
        promote(registry, "m", version, "production")

    results.delete("2")
    results.write("notes", {"about": "this is no result"})
    assert promote(registry, "m", version, "production").evidence.endswith("/1.json")


def test_a_cut_question_file_in_the_store_is_refused_and_mended(store, tmp_path):
    registry = Registry(store)
    original = tmp_path / ".q.jsonl"
    original.write_text("".join(json.dumps({"question": n}) + "\n" for n in range(9)))
    (key,) = store_input_files(registry, "m", [str(original), "gsm8k"]).values()
    url = registry.storage.url(key)
    assert store_input_files(registry, "m", [url]) == {url: key}
    registry.storage.write(key, original.read_bytes().splitlines()[0])
    with pytest.raises(NibbleflowError, match="is damaged"), local_file(url):
        pass
    store_input_files(registry, "m", [str(original)])
    with local_file(url) as path:
        assert path.read_bytes() == original.read_bytes()


def test_damaged_hints_and_local_copies_are_made_again(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("NIBBLEFLOW_HOME", str(tmp_path / "home"))
    registry = Registry(f"s3://{bucket.name}")
    manifest = random_version(tmp_path / "a", 0, megabytes=17)
    registry.storage.write(f"models/m/files/{manifest.files['big one.bin'].sha256}", b"\xff/../\0")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry.storage, "delete", lambda key: None)  # so that the upload's mark stays
        registry.push(tmp_path / "a", "m", manifest)
    marks = registry.marks("m", manifest.version)
    (mark,) = (mark for mark in marks.list_all() if mark.startswith("upload."))
    registry.storage.write(f"{marks.root}/{mark}", b"\xff\xfe")
    registry.push(tmp_path / "a", "m", manifest, resend=True)

    copy = Path(registry.checkout("m", manifest), "nibbleflow.json")
    copy.write_text("{")
    registry.checkout("m", manifest)
    assert copy.read_bytes() == manifest.to_bytes()
