"""What a rollout refuses before it touches any server."""

import json
from contextlib import ExitStack

import pytest

from nibbleflow.checkpoint.verify import manifest_for
from nibbleflow.errors import NibbleflowError
from nibbleflow.flows.rollout import rollout
from nibbleflow.registry.registry import Registry
from tests.support.models import copy_of
from tests.support.scripted import serving
from tests.support.services import WITH_PREFECT

pytestmark = WITH_PREFECT
LLAMA = {"architectures": ["LlamaForCausalLM"], "weight_version": "old"}


def sglang(folder, quantization=None, **info):
    return {
        "/get_model_info": LLAMA | {"model_path": str(folder)} | info,
        "/v1/models": {"data": [{"id": "m", "owned_by": "sglang"}]},
        "/server_info": {"version": "0.5.17", "quantization": quantization},
    }


def ours(**info):
    info = LLAMA | {"model_path": "m", "tokenizer_path": "m", "execution": {}, "quantization": "NVFP4"} | info
    return {"/get_model_info": info, "/weights_checker": {"per_engine_checksum": "0"}}


def test_every_replica_is_checked_before_the_first_reload(prefect, tiny, tmp_path):
    store = str(tmp_path / "store")
    manifest = manifest_for(tiny(nvfp4=True))
    Registry(store).push(tiny(nvfp4=True), "m", manifest)
    same = tiny(seed=1, nvfp4=True)
    deeper = copy_of(same, tmp_path / "deeper")
    config = json.loads((deeper / "config.json").read_text())
    (deeper / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 80}))

    def refusal(*servers, **options):
        asked = []

        def playing(routes):
            def respond(path, body, headers):
                asked.append(path)
                return (200, routes[path]) if path in routes else (404, {})

            return serving(respond)

        with ExitStack() as stack, pytest.raises(NibbleflowError, match="No server was touched") as raised:
            urls = [stack.enter_context(playing(routes)) for routes in (ours(), *servers)]
            rollout(f"m@{manifest.version}", urls, store=store, shared_folder=str(tmp_path / "s"), **options)
        assert "/update_weights_from_disk" not in asked
        assert not (tmp_path / "s").exists()
        return str(raised.value)

    unsafe = refusal(sglang(same))
    assert "is SGLang 0.5.17, whose reload of W4A16_NVFP4" in unsafe
    assert "--allow-unsafe-reload" in unsafe

    # What is known not to fit is refused even to a user who takes the risk.
    misfits = {
        "it runs Qwen3ForCausalLM": sglang("hub/id", architectures=["Qwen3ForCausalLM"]),
        "its format is 16-bit": sglang(tiny()),
        "its num_hidden_layers is 80": sglang(deeper),
        "--quantization fp8": sglang("hub/id", "fp8"),
        "it runs GPT2LMHeadModel": ours(architectures=["GPT2LMHeadModel"]),
        "its format is AWQ": ours(quantization="AWQ"),
    }
    lines = refusal(*misfits.values(), allow_unsafe_reload=True).splitlines()
    for cause, line in zip(misfits, lines[:-1], strict=True):
        assert cause in line

    kinds = {
        "is vLLM": {"/v1/models": {"data": [{"id": "m", "owned_by": "vllm"}]}},
        "is SGLang's router": ours() | {"/get_server_info": {"router_manager": True}},
        "is an unknown kind": {"/get_model_info": {"model_path": "m"}},
    }
    for cause, routes in kinds.items():
        assert cause in refusal(routes, allow_unsafe_reload=True)
