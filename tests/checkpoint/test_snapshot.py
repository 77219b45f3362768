"""Snapshots through the real hub client, from a hub on loopback."""

import shutil

import pytest

from nibbleflow.checkpoint.snapshot import fetch_snapshot
from nibbleflow.errors import CheckpointError, NibbleflowError, UnreachableError, UnsupportedError
from nibbleflow.options.common import HubOptions
from tests.support.models import copy_of, editing_json, editing_tensors, flip_byte, write_model
from tests.support.services import cli

REPO = "owner/tiny"
SECOND = "model-00002-of-00003.safetensors"
ONLINE = HubOptions()
OFFLINE = HubOptions(offline=True)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 5\n"


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("sharded"), shard_size="330KB")
    assert (folder / SECOND).is_file()
    for unneeded in ("pytorch_model.bin", "consolidated.safetensors", "README.md", "onnx/model.safetensors"):
        (folder / unneeded).parent.mkdir(exist_ok=True)
        (folder / unneeded).write_text(f"not needed: {unneeded}")
    return folder


@pytest.fixture
def cached(hub, sharded):
    hub.publish(REPO, sharded)
    snapshot = fetch_snapshot(REPO, ONLINE)
    hub.downloads.clear()
    hub.requests.clear()
    return snapshot


def forget_listings(snapshot):
    for name in (".nibbleflow", "trees"):
        shutil.rmtree(snapshot.path.parents[1] / name, ignore_errors=True)


def test_only_what_is_needed_is_downloaded_into_the_standard_cache(hub, sharded):
    from huggingface_hub import scan_cache_dir, try_to_load_from_cache

    commit = hub.publish(REPO, sharded)
    snapshot = fetch_snapshot(REPO, ONLINE)
    needed = {
        p.name for p in sharded.iterdir() if p.is_file() and not p.read_bytes().startswith(b"not needed")
    }
    assert snapshot.commit == commit and sorted(hub.downloads) == sorted(needed)
    assert try_to_load_from_cache(REPO, SECOND, cache_dir=hub.cache) == str(snapshot.path / SECOND)
    assert not scan_cache_dir(hub.cache).warnings


def test_a_pinned_commit_needs_no_network(hub, cached):
    assert fetch_snapshot(REPO, HubOptions(revision=cached.commit)).path == cached.path
    assert fetch_snapshot(REPO, OFFLINE).path == cached.path
    assert hub.requests == []


def unlink_after_damage(path):
    flip_byte(path)
    path.unlink()


DAMAGE = {
    "absent": lambda path: (path.resolve().unlink(), path.unlink()),
    "dangling link": lambda path: path.resolve().unlink(),
    "flipped bit": flip_byte,
    "cut by one byte": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "emptied": lambda path: path.write_bytes(b""),
    "web page": lambda path: path.write_bytes(b"<!DOCTYPE html><title>Sign in</title>"),
    "LFS pointer": lambda path: path.write_bytes(LFS_POINTER),
    "bad blob without a link": unlink_after_damage,
}


@pytest.mark.parametrize("listing", [True, False], ids=["listed", "older cache"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_refused_offline_and_mended_online(hub, sharded, cached, damage, listing):
    DAMAGE[damage](cached.path / SECOND)
    if not listing:
        forget_listings(cached)
    with pytest.raises(CheckpointError, match=SECOND):
        fetch_snapshot(REPO, OFFLINE)
    assert fetch_snapshot(REPO, ONLINE).fetched == (SECOND,)
    assert hub.downloads == [SECOND]
    assert (cached.path / SECOND).read_bytes() == (sharded / SECOND).read_bytes()


def test_a_small_file_is_checked_too(hub, cached):
    config = cached.path / "config.json"
    config.write_text(config.read_text().replace("1e-06", "1e-05"))
    assert fetch_snapshot(REPO, ONLINE).fetched == ("config.json",)


def test_without_an_index_the_numbering_names_the_missing_shard(hub, sharded, tmp_path):
    folder = copy_of(sharded, tmp_path / "model")
    (folder / "model.safetensors.index.json").unlink()
    (folder / "consolidated.safetensors").unlink()
    hub.publish(REPO, folder)
    snapshot = fetch_snapshot(REPO, ONLINE)
    DAMAGE["absent"](snapshot.path / SECOND)
    forget_listings(snapshot)
    with pytest.raises(CheckpointError, match=f"{SECOND}: missing"):
        fetch_snapshot(REPO, OFFLINE)
    assert fetch_snapshot(REPO, ONLINE).fetched == (SECOND,)


@pytest.mark.parametrize("pinned", [False, True])
def test_a_hub_that_is_down_and_a_half_full_cache_are_an_error(hub, cached, pinned, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)  # the client's own back-off
    DAMAGE["absent"](cached.path / SECOND)
    hub.status = 503
    with pytest.raises(UnreachableError, match="The hub did not serve"):
        fetch_snapshot(REPO, HubOptions(revision=cached.commit if pinned else None))


def test_unusual_shard_names_and_a_stale_partial_download_are_accepted(hub, sharded, tmp_path):
    folder = copy_of(sharded, tmp_path / "model")
    with editing_json(folder / "model.safetensors.index.json") as index:
        names = {old: f"part {old[10]}.weights.safetensors" for old in index["weight_map"].values()}
        index["weight_map"] = {tensor: names[old] for tensor, old in index["weight_map"].items()}
    for old, new in names.items():
        (folder / old).rename(folder / new)
    hub.publish(REPO, folder)
    snapshot = fetch_snapshot(REPO, ONLINE)
    (snapshot.path / "part 2.weights.safetensors").resolve().with_suffix(".incomplete").write_text("stale")
    assert fetch_snapshot(REPO, OFFLINE).path == snapshot.path


def test_a_partial_revision_is_never_replaced_by_the_older_whole_one(hub, cached, tmp_path):
    newer = hub.publish(REPO, write_model(tmp_path / "newer", seed=1, shard_size="330KB"))
    hub.damaged.add(SECOND)
    with pytest.raises(CheckpointError, match="The download itself is damaged"):
        fetch_snapshot(REPO, ONLINE)
    with pytest.raises(CheckpointError, match=newer[:12]):
        fetch_snapshot(REPO, OFFLINE)
    assert fetch_snapshot(REPO, HubOptions(revision=cached.commit, offline=True)).path == cached.path


def test_a_tensor_that_the_hub_itself_lacks_is_named(hub, tiny, tmp_path):
    with editing_tensors(folder := copy_of(tiny(), tmp_path / "model")) as tensors:
        del tensors["model.layers.1.mlp.up_proj.weight"]
    hub.publish(REPO, folder)
    with pytest.raises(CheckpointError, match=r"layers.1.mlp.up_proj.weight: missing"):
        fetch_snapshot(REPO, ONLINE)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "novel", "architectures": ["NovelForCausalLM"]}, "NovelForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "not a causal language model"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
    ],
)
def test_what_cannot_be_served_is_refused_before_its_weights_are_downloaded(
    hub, tiny, tmp_path, change, named
):
    with editing_json((folder := copy_of(tiny(), tmp_path / "model")) / "config.json") as config:
        config.update(change)
    hub.publish(REPO, folder)
    with pytest.raises(UnsupportedError, match=named):
        fetch_snapshot(REPO, ONLINE)
    assert "model.safetensors" not in hub.downloads


def test_unknown_names(hub, cached):
    with pytest.raises(NibbleflowError, match="no such revision"):
        fetch_snapshot(REPO, HubOptions(revision="nope"))
    with pytest.raises(NibbleflowError, match="refused model owner/other"):
        fetch_snapshot("owner/other", ONLINE)
    with pytest.raises(NibbleflowError, match="Run once online"):
        fetch_snapshot("owner/other", OFFLINE)


def test_the_command_honours_token_revision_and_cache(hub, tiny, tmp_path):
    hub.publish(REPO, tiny())
    commit = hub.publish(REPO, tiny(seed=1), branch="v2")
    hub.token = "hf_secret"
    flags = ["--revision", "v2", "--cache-dir", tmp_path / "elsewhere"]
    assert "HF_TOKEN" in cli("fetch", REPO, *flags, status=1)
    result = cli("fetch", REPO, *flags, "--token", "hf_secret", "--json")
    assert result["commit"] == commit and result["path"].startswith(str(tmp_path / "elsewhere"))
    assert cli("fetch", REPO, *flags, "--offline", "--json") == result | {"downloaded": []}
