"""KL over HTTP against the full one from transformers, and the gate on a real model with planted damage."""

from dataclasses import replace

import httpx
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.damage import DAMAGES, damaged_copy
from nibbleflow.checkpoint.snapshot import Snapshot
from nibbleflow.checkpoint.tokenizer import load_tokenizer
from nibbleflow.client.launch import EngineProcess
from nibbleflow.errors import RestartNeededError
from nibbleflow.evaluate.fidelity import (
    TOP_TOKENS,
    PositionLogprobs,
    Probe,
    TextLogprobs,
    measure_fidelity,
    top_kl,
)
from nibbleflow.evaluate.gate import judge
from nibbleflow.evaluate.options import GateOptions, TaskOptions
from nibbleflow.evaluate.run import evaluate
from nibbleflow.evaluate.servers import ModelServer
from nibbleflow.evaluate.task import OTHER_TEXT, load_task
from nibbleflow.options.common import HubOptions
from nibbleflow.quantize.calibration import BUILT_IN, load_calibration
from nibbleflow.quantize.options import Recipe
from nibbleflow.quantize.run import quantize
from tests.support.models import reference_logprobs, reference_model
from tests.support.scripted import serving

ONE_WORKER = pytest.mark.xdist_group("smollm")  # they share a costly fixture
TASK_OPTIONS = TaskOptions(
    dataset="word-problems", num_shots=1, num_questions=2, max_new_tokens=20, fidelity_texts=3
)


def entries(logprobs):
    top_logprobs = {str(token): logprob for token, logprob in enumerate(logprobs.tolist())}
    return TextLogprobs.from_positions("", [PositionLogprobs("", top_logprobs)]).entries()


@given(st.integers(0, 999), st.sampled_from([3, TOP_TOKENS, 300]), st.floats(0, 2))
def test_the_kl_of_the_top_tokens_is_exact_when_all_are_listed_and_else_lower(seed, vocabulary, noise):
    torch.manual_seed(seed)
    logits = 3 * torch.randn(vocabulary)
    p = logits.log_softmax(0)
    q = (logits + noise * torch.randn(vocabulary)).log_softmax(0)
    full = float((p.exp() * (p - q)).sum())
    kl = top_kl(entries(p), entries(q))[0]
    assert (full if vocabulary <= TOP_TOKENS else 0) - 1e-5 <= kl <= full + 1e-5


def test_models_with_no_top_token_in_common_are_far_apart():
    logprobs = -torch.arange(100.0).log_softmax(0).flip(0).abs()
    assert top_kl(entries(logprobs), entries(logprobs.flip(0)))[0] > 10


def probe(odd_texts, seed):
    """Return readings of ten texts, of which the first `odd_texts` are split into other tokens."""
    torch.manual_seed(seed)
    readings = []
    for number in range(10):
        top_logprobs = dict(zip("abc", torch.randn(3).log_softmax(0).tolist(), strict=True))
        positions = [PositionLogprobs("a", top_logprobs)] * (3 if number < odd_texts else 2)
        readings.append(TextLogprobs.from_positions(f"text {number}", positions))
    return Probe(route="generate", readings={"questions": readings})


def test_a_text_that_one_server_splits_otherwise_is_left_out_and_many_show_another_tokenizer():
    measured = measure_fidelity(probe(0, seed=0), probe(1, seed=1), 0.95)
    others = [probe(0, seed) for seed in (0, 1)]
    for other in others:
        del other.readings["questions"][0]
    assert measured.kinds == measure_fidelity(*others, 0.95).kinds and measured.kinds["questions"].texts == 9
    assert (measured.texts_left_out, measured.tokenizers_differ) == (1, False)
    assert measure_fidelity(probe(0, seed=0), others[1], 0.95) == measured
    assert measure_fidelity(probe(0, seed=0), probe(5, seed=1), 0.95).tokenizers_differ


def test_a_passage_that_is_pasted_again_counts_once(tmp_path):
    (tmp_path / "text.txt").write_text("One.\n \nTwo.\n\n" * 9)
    options = replace(TASK_OPTIONS, other_text=str(tmp_path / "text.txt"))
    assert load_task(options, HubOptions()).texts["other text"] == ["One.", "Two."]


def test_the_other_text_is_not_the_calibration_text():
    def phrases(path):
        words = path.read_text().lower().split()
        return set(zip(*(words[start:] for start in range(6)), strict=False))

    assert not phrases(OTHER_TEXT) & phrases(BUILT_IN)


def evaluate_url(url):
    with ModelServer(url) as server:
        return evaluate(server, load_task(TASK_OPTIONS, HubOptions()))


@pytest.fixture(scope="module")
def real(smollm, tmp_path_factory):
    """SmolLM2's evaluation, and an engine on a form of it with two layers in NVFP4, for speed."""
    with EngineProcess(smollm, "cpu") as engine:
        source = evaluate_url(engine.wait_until_ready().url)
    folder = tmp_path_factory.mktemp("real") / "nvfp4"
    recipe = Recipe("max", (r"re:.*layers\.(?!1[56]\.)",), True)
    quantize(Snapshot("smol", smollm), folder, recipe, load_calibration(None), "cpu")
    with EngineProcess(folder, "cpu") as engine:
        yield source, folder, engine.wait_until_ready(), evaluate_url(engine.url)


@ONE_WORKER
def test_kl_over_http_is_close_to_the_full_one(smollm, real):
    source, folder, _, candidate = real
    models = (reference_model(smollm), reference_model(folder))
    encode = load_tokenizer(smollm).encode
    for kind, divergence in measure_fidelity(source.probe, candidate.probe, 0.95).kinds.items():
        texts = load_task(TASK_OPTIONS, HubOptions()).texts[kind]
        p, q = (torch.cat([reference_logprobs(m, encode(text).ids)[:-1] for text in texts]) for m in models)
        assert 0.65 < divergence.kl.value / (p.exp() * (p - q)).sum(1).mean() < 1
        assert divergence.tokens == len(p) and divergence.top1.value == pytest.approx(
            (p.argmax(1) == q.argmax(1)).double().mean()
        )


@ONE_WORKER
def test_an_openai_compatible_server_gives_the_same_answers_and_fidelity(real):
    source, _, client, native = real

    def only_openai(path, body, _):
        if not path.startswith("/v1/"):
            return 404, {}
        reply = httpx.request(
            "POST" if body else "GET", client.url + path, json=body, timeout=99, trust_env=False
        )
        return reply.status_code, reply.json()

    with serving(only_openai) as url:
        other = evaluate_url(url)
    assert [a.output for a in other.answers] == [
        a.output for a in native.answers
    ] and other.probe.route == "openai"
    kls = [
        [divergence.kl.value for divergence in measure_fidelity(source.probe, run.probe, 0.95).kinds.values()]
        for run in (other, native)
    ]
    assert len(kls[0]) == 2 and np.allclose(*kls, rtol=0.02)


@ONE_WORKER
def test_the_gate_rejects_planted_damage_and_passes_the_sound_checkpoint(real, tmp_path):
    """The margin is set aside: so few questions could decide nothing."""
    source, folder, client, sound = real
    for reference in (source, sound):
        assert judge(sound, {"it": reference}, GateOptions(margin=100)).outcome == "pass"
    for damage in DAMAGES:
        copy = damaged_copy(folder, tmp_path / damage.__name__, damage)
        try:
            client.reload(copy)
            candidate = evaluate_url(client.url)
            expected = "KL from it"
        except RestartNeededError:
            with EngineProcess(copy, "cpu") as engine:
                candidate = evaluate_url(engine.wait_until_ready().url)
                expected = "tokenizer differs"
        verdict = judge(candidate, {"it": source}, GateOptions(margin=100))
        assert verdict.outcome == "fail" and expected in verdict.reason, verdict.checks
    client.reload(folder)


def test_kl_is_not_measured_on_equal_replies_alone_or_on_one_text_many_times():
    readings = probe(0, 0).readings["questions"]

    def unmeasured(kind, first, second):
        sides = [
            Probe(route="generate", readings={kind: texts, "other": readings}) for texts in (first, second)
        ]
        return measure_fidelity(*sides, 0.95).unmeasured_reason

    assert unmeasured("questions", readings[:9], readings[1:]) is None
    assert "its own replies" in unmeasured("replies", readings[:9], readings[1:])
    assert "all alike" in unmeasured("questions", readings[:1] * 9, readings[:1] * 9)
