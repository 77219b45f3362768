"""A tiny random model of each architecture goes through `release`, and what was promoted is served."""

import httpx
import pytest
import torch
from transformers import CONFIG_MAPPING

from nibbleflow.client.launch import EngineProcess
from tests.support.architectures import ARCHITECTURES, DRAWN, dequantized_model, write_architecture
from tests.support.engine import generate
from tests.support.models import reference_logprobs
from tests.support.questions import sums, write_jsonl
from tests.support.services import WITH_PREFECT, cli
from tests.support.sources import as_fp8, as_mxfp4

pytestmark = WITH_PREFECT
ENCODINGS = {"deepseek_v3": as_fp8, "gpt_oss": as_mxfp4}  # as their makers publish them
QUICK = {"deepseek_v3"}
PROMPT = list(range(5, 200, 9))


@pytest.mark.parametrize(
    "model_type",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in ARCHITECTURES | DRAWN],
)
def test_a_release_is_served_as_its_dequantization(prefect, tmp_path, model_type):
    if model_type not in CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {model_type}")
    plain = write_architecture(tmp_path / "plain", model_type)
    source = ENCODINGS[model_type](plain, tmp_path / "source") if model_type in ENCODINGS else plain
    store = ["--store", tmp_path / "store"]
    questions = ["--dataset", write_jsonl(tmp_path / "q.jsonl", sums(0, 4)), "--num-shots", 0]
    short = ["--max-new-tokens", 4, "--device", "cpu", "--margin", 100, "--max-kl", 1]
    release = cli("release", source, "--name", "m", *store, *questions, *short, "--json")
    assert release["promoted"] and "NVFP4" in release["candidate"]["engine"]

    assert release["w4a4"]["kinds"], release["w4a4"]

    cli("pull", "m@production", tmp_path / "pulled", *store)
    with EngineProcess(tmp_path / "pulled", "cpu") as engine:
        engine.wait_until_ready()
        with httpx.Client(base_url=engine.url, timeout=60, trust_env=False) as http:
            reply = generate(
                http, {"max_new_tokens": 12}, input_ids=PROMPT, return_logprob=True, logprob_start_len=0
            )
    scored = reply["meta_info"]["input_token_logprobs"][1:] + reply["meta_info"]["output_token_logprobs"]
    served = torch.tensor([logprob for logprob, *_ in scored])
    tokens = PROMPT + reply["output_ids"]
    expected = reference_logprobs(dequantized_model(tmp_path / "pulled", plain), tokens)
    assert (served - expected[range(len(tokens) - 1), tokens[1:]]).abs().max() < 0.02
