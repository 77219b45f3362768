"""Drafts from a request's own text change no output."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.speculation.ngram import MIN_MATCH, NgramDrafter, continuation
from nibbleflow.errors import UnsupportedError, UsageError
from tests.engine.test_scheduler import assert_greedy
from tests.support.driver import Driver, random_tokens
from tests.support.engine import generate, metrics, serving, stream
from tests.support.models import reference_model

pytestmark = pytest.mark.usefixtures("always_draft")
PROMPTS = [random_tokens(70) + random_tokens(5 + 9 * seed, seed + 1) for seed in range(5)]
SAMPLINGS = [
    {},
    {"temperature": 0.9, "seed": 3, "top_k": 20, "top_p": 0.9},
    {"temperature": 1.0, "seed": 4, "penalties": (0.4, 0.2, 1.3), "biased_token_ids": [7], "biases": [2.0]},
    {"logprob_start": 60, "top_logprobs": 2},
    {"temperature": 0.5, "seed": 5},
]


@given(st.lists(st.integers(0, 2), min_size=1, max_size=30), st.integers(0, 12))
def test_a_draft_continues_the_latest_longest_match(tokens, max_count):
    matches = [
        (length, end)
        for length in range(MIN_MATCH, max(max_count, MIN_MATCH) + 1)
        for end in range(length, len(tokens))
        if tokens[end - length : end] == tokens[-length:]
    ]
    length, end = max(matches, default=(0, 0))
    assert continuation(np.array(tokens), max_count).tolist() == (tokens[end:] * 12)[: min(length, max_count)]


def answers(driver, new_tokens=40, **more):
    requests = [
        driver.submit(prompt, new_tokens, logprobs=True, **sampling, **more)
        for prompt, sampling in zip(PROMPTS, SAMPLINGS, strict=True)
    ]
    return [driver.result(request) for request in requests]


def visible(outputs):
    return [
        (each.tokens, each.logprobs, each.prompt_logprobs, each.finished.reason, each.finished.routed_experts)
        for each in outputs
    ]


def draft_from(expected, monkeypatch):
    """Draft the right tokens, but spoil every seventh, as no random model's text would."""
    texts = {
        len(prompt): np.array(prompt + each.tokens) for prompt, each in zip(PROMPTS, expected, strict=True)
    }

    def draft(_, table, slots, max_counts, last_rows):
        drafts = []
        for slot, count in zip(slots, max_counts, strict=True):
            text = np.append(texts[table.prompt_length[slot]], np.zeros(64, int))
            positions = table.num_tokens[slot] + np.arange(count)
            drafts.append(np.where(positions % 7, text[positions], (text[positions] + 1) % 256))
        return drafts

    monkeypatch.setattr(NgramDrafter, "draft", draft)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("gemma3_text", {"chunked_prefill_size": 8}),
        ("qwen3_moe", {"max_total_tokens": 256, "enable_return_routed_experts": True}),
        ("deepseek_v3", {"max_running_requests": 1}),
    ],
)
def test_the_output_is_the_same_bit_for_bit(tiny, family, options, device, monkeypatch):
    options = options | {"deterministic": True, "overlap": True}
    more = {"routed_experts_start": 0} if "enable_return_routed_experts" in options else {}
    expected = answers(Driver(tiny(family), device, **options), **more)
    driver = Driver(tiny(family), device, speculative_algorithm="NGRAM", **options)
    draft_from(expected, monkeypatch)  # after the warm-up, which has prompts of its own
    scheduler = driver.engine.scheduler
    free_pages = scheduler.pool.num_available
    for _ in range(2):  # the second round reads the pages that the first has cached
        actual = answers(driver, **more)
        assert visible(actual) == visible(expected)
        assert all(10 < each.finished.num_correct_drafts < each.finished.num_drafts for each in actual)
    assert scheduler.pool.num_available == free_pages
    assert bool(scheduler.num_preemptions) == ("max_total_tokens" in options)


def test_a_stop_token_among_the_drafts_ends_the_request_there(tiny, monkeypatch):
    plain = Driver(tiny(), deterministic=True)
    endless = answers(plain)
    stops = {
        "stop_token_ids": [each.tokens[17] for each in endless],
        "ignore_eos": False,
        "min_new_tokens": 4,
    }
    expected = answers(plain, **stops)
    assert sum(each.finished.reason == "stop" and len(each.tokens) > 4 for each in expected) >= 3
    draft_from(endless, monkeypatch)
    driver = Driver(tiny(), deterministic=True, speculative_algorithm="NGRAM")
    assert visible(answers(driver, **stops)) == visible(expected)


def test_real_lookups_give_transformers_tokens_up_to_the_contexts_end(tiny, device):
    driver = Driver(tiny(), device, overlap=True, speculative_algorithm="NGRAM", context_length=150)
    prompt = random_tokens(30)
    (output,) = driver.generate([prompt], 120, logprobs=True)
    assert len(output.tokens) == 120 and output.finished.num_correct_drafts > 20  # a random model soon loops
    assert_greedy(reference_model(tiny()), prompt, output, 2e-4 if device == "cpu" else 0.08)


def test_an_abort_during_a_verifying_step_frees_everything(tiny):
    driver = Driver(tiny(), overlap=True, speculative_algorithm="NGRAM")
    scheduler = driver.engine.scheduler
    free_pages = scheduler.pool.num_available
    request = driver.begin(random_tokens(30), 500)
    driver.run_until(lambda: scheduler._steps and scheduler._steps[-1].has_drafts)
    scheduler.abort([request])
    assert driver.signature() == Driver(tiny(), overlap=True, speculative_algorithm="NGRAM").signature()
    assert scheduler.pool.num_available == free_pages


def test_the_server_takes_sglangs_flags_and_reports_its_fields(tiny, tmp_path):
    flags = ["--speculative-algorithm=ngram", "--speculative-num-draft-tokens=6"]
    flags += ["--speculative-ngram-max-bfs-breadth", "10", "--enable-deterministic-inference"]
    patch = "import nibbleflow.engine.speculation.governor as g; g.Governor.allows_drafts = lambda *_: True"
    sampling = {"max_new_tokens": 120, "temperature": 0, "ignore_eos": True}
    with serving(tiny(), tmp_path, *flags, patch=patch) as (_, http):
        reply = generate(http, sampling, input_ids=random_tokens(30), return_logprob=True)
        chunks = stream(http, sampling, input_ids=random_tokens(30))
        counted = metrics(http)
    (expected,) = Driver(tiny(), deterministic=True).generate([random_tokens(30)], 120, logprobs=True)
    meta = reply["meta_info"]
    assert reply["output_ids"] == chunks[-1]["output_ids"] == expected.tokens
    assert [entry[0] for entry in meta["output_token_logprobs"]] == expected.logprobs
    assert 1 < meta["spec_accept_length"] <= 6 and 0 < meta["spec_accept_rate"] <= 1
    assert counted["inter_token_latency_seconds_count"] == 2 * 119


def test_what_cannot_speculate_is_refused(tiny):
    with pytest.raises(UsageError, match="gated delta net"):
        Driver(tiny("qwen3_5_text"), speculative_algorithm="NGRAM")
    with pytest.raises(UnsupportedError, match="--speculative-algorithm"):
        Driver(tiny(), engine="reference", speculative_algorithm="NGRAM")
    with pytest.raises(UnsupportedError, match="no layer for multi-token prediction"):
        Driver(tiny(), speculative_algorithm="NEXTN")
    with pytest.raises(UsageError, match="needs --speculative-algorithm"):
        EngineOptions(speculative_num_steps=2)
    with pytest.raises(UsageError, match="NGRAM, NEXTN"):
        EngineOptions(speculative_algorithm="EAGLE3")
