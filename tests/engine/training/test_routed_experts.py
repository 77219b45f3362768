"""`return_routed_experts` against the choices of transformers' routers."""

import base64

import numpy as np
import pytest
import torch

from nibbleflow import NibbleflowError
from tests.support.driver import Driver, random_tokens
from tests.support.models import reference_model, write_model

TOP_K = 2


def decoded(text, num_layers):
    return np.frombuffer(base64.b64decode(text), np.int32).reshape(-1, num_layers, TOP_K)


def test_the_experts_are_transformers_with_chunks_a_shared_prefix_and_preemption(tmp_path, device):
    folder = write_model(tmp_path, "qwen3_moe", num_hidden_layers=3, mlp_only_layers=[1])
    model = reference_model(folder)
    options = {"chunked_prefill_size": 24, "max_total_tokens": 160, "enable_return_routed_experts": True}
    driver = Driver(folder, device, overlap=True, **options)
    prompts = [random_tokens(35) + random_tokens(3 + index, index + 1) for index in range(4)]
    outputs = driver.generate(prompts, 30, routed_experts_start=0)
    assert driver.engine.scheduler.num_preemptions and outputs[1].finished.cached_tokens
    for prompt, output in zip(prompts, outputs, strict=True):
        routed = decoded(output.finished.routed_experts, 3)
        logits = model(
            torch.tensor([[*prompt, *output.tokens[:-1]]]), output_router_logits=True
        ).router_logits
        expected = torch.stack(logits, dim=1).topk(TOP_K).indices.numpy()
        assert len(routed) == len(expected) and not routed[:, 1].any()
        # bf16 decides some near-ties otherwise.
        assert (routed[:, [0, 2]] == expected).mean() >= (1 if device == "cpu" else 0.9)


@pytest.mark.xdist_group("training")
def test_the_rows_follow_the_start_and_end_with_a_stop_string(moe):
    prompt = random_tokens(20)

    def ask(start=0, **sampling):
        sampling = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True} | sampling
        moe.client.flush_cache()
        (reply,) = moe.client.generate(
            [prompt], sampling, return_routed_experts=True, routed_experts_start_len=start
        )
        return reply, decoded(reply["meta_info"]["routed_experts"], 2)

    reply, whole = ask()
    assert len(whole) == 20 + 12 - 1
    assert np.array_equal(ask(7)[1], whole[7:]) and np.array_equal(ask(-1)[1], whole[19:])
    assert np.array_equal(ask(max_new_tokens=0)[1], whole[:19])
    stopped, rows = ask(stop=next(letter for letter in reply["text"] if letter.isascii()))
    assert np.array_equal(rows, whole[: 19 + len(stopped["output_ids"])]) and len(rows) < len(whole)
    with pytest.raises(NibbleflowError, match="the prompt has 20 tokens"):
        ask(21)
