"""Rollouts to real engines, one of them dressed as SGLang."""

from contextlib import ExitStack

import httpx
import pytest
import torch
from safetensors.torch import save_file

from nibbleflow.checkpoint.verify import manifest_for
from nibbleflow.client.fleet import Replica
from nibbleflow.client.launch import EngineProcess
from nibbleflow.errors import NibbleflowError, RestartNeededError, UsageError
from nibbleflow.flows.release import release
from nibbleflow.flows.rollout import rollout
from tests.support.scripted import serving
from tests.support.services import WITH_PREFECT, cli

pytestmark = WITH_PREFECT


class AsSglang:
    """Loads only folders, repeats whatever version it is told, and may load the wrong weights."""

    def __init__(self, url):
        self.url = url
        self.path = None
        self.instead = {}
        self.refuse = None
        self.reloads = 0

    def __call__(self, route, body, _):
        if route == "/update_weights_from_disk":
            assert body["model_path"].startswith("/")
            self.reloads = self.reloads + 1
            self.path = body["model_path"]
            body["model_path"] = self.instead.get(self.path, self.path)
        if route == "/v1/models":
            return 200, {"data": [{"id": "m", "owned_by": "sglang"}]}
        if route == "/server_info":
            return 200, {"version": "0.5.17"}
        reply = httpx.request(
            "POST" if body else "GET", self.url + route, json=body, timeout=60, trust_env=False
        )
        if route == "/get_model_info":
            info = reply.json()
            return 200, {
                "model_path": self.path or info["model_path"],
                "weight_version": info["weight_version"],
                "architectures": info["architectures"],
            }
        if route == "/update_weights_from_disk":  # a failure may come after the weights were overwritten
            return (
                (400, {"message": "out of memory"}) if self.path == self.refuse else (200, {"success": True})
            )
        return reply.status_code, reply.json()


def test_all_or_none(prefect, bucket, tiny, tmp_path):
    store = f"s3://{bucket.name}"
    old = tiny(seed=1, nvfp4=True)
    task = {
        "dataset": "word-problems",
        "num_shots": 1,
        "num_questions": 6,
        "max_new_tokens": 4,
        "margin": 100,
        "weight_only": True,  # as the old weights are, or SGLang would need a restart
    }
    with ExitStack() as stack:
        engines = [stack.enter_context(EngineProcess(old, "cpu")) for _ in range(2)]
        made = release(str(tiny()), "m", store=store, recipe="max", device="cpu", **task).result
        ours, theirs = (engine.wait_until_ready() for engine in engines)
        sglang_url = stack.enter_context(serving(sglang := AsSglang(theirs.url)))
        before = ours.checksum()
        folder = str(tmp_path / "shared" / "m" / made.version)
        options = {"store": store, "shared_folder": str(tmp_path / "shared"), "num_questions": 4}
        options["allow_unsafe_reload"] = True

        def assert_refused(cause, urls, kind=NibbleflowError, **changes):
            with pytest.raises(kind, match=cause):
                rollout("m@production", urls, **options | changes)
            assert [ours.checksum(), theirs.checksum()] == [before] * 2
            assert ours.model_info()["weight_version"] == manifest_for(old).weight_version

        assert_refused("--shared-folder", [ours.url, sglang_url], UsageError, shared_folder=None)
        sglang.refuse = folder
        assert_refused("out of memory.*Every engine is back", [ours.url, sglang_url])
        sglang.refuse = None
        sglang.instead = {folder: str(old)}
        assert_refused("canary .* failed: its top token", [sglang_url, ours.url])
        sglang.instead = {}

        flags = ["--store", store, "--shared-folder", tmp_path / "shared", "--allow-unsafe-reload", "--json"]
        done = cli("rollout", "m@production", ours.url, sglang_url, *flags)
        assert done["version"] == made.version and "KL 0.000" in done["engines"][ours.url]
        assert ours.checksum() == theirs.checksum() != before
        reloads = sglang.reloads
        del options["allow_unsafe_reload"]  # it needs no reload
        again = rollout("m@production", [ours.url, sglang_url], **options)
        assert sglang.reloads == reloads and "already there; canary" in again[ours.url]


def test_only_the_old_weights_get_the_old_name_back(tiny, tmp_path):
    old = tiny(nvfp4=True)
    new = tiny(seed=1, nvfp4=True)
    save_file({"model.norm.weight": torch.full([128], 2.0)}, tmp_path / "model.safetensors")
    with EngineProcess(old, "cpu", ["--weight-version=step-6"]) as engine:
        client = engine.wait_until_ready()

        def there_and_back():
            member = Replica.survey(client, client)
            member.reload_to(str(new), manifest_for(new).weight_version)
            member.move_back()
            assert client.checksum() == member.checksum

        there_and_back()
        assert client.model_info()["weight_version"] == "step-6"
        with pytest.raises(RestartNeededError, match=client.url):
            Replica.survey(client, client).reload_to(str(tiny()), "any")

        client.reload(tmp_path, "step-7", partial=True)
        with pytest.raises(NibbleflowError, match=r"partial updates.*not step-7"):
            there_and_back()
        assert client.model_info()["weight_version"] == manifest_for(old).weight_version


def test_a_key_in_a_url_is_refused_before_prefect_records_it():
    said = cli("rollout", "m@production", "http://me:s3cret@127.0.0.1:9", status=2)
    assert "NIBBLEFLOW_ADMIN_API_KEY" in said and "s3cret" not in said and "Starting Prefect" not in said
