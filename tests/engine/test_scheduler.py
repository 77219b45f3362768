"""Batching, paging, sharing, chunking and preemption never change what a request gets."""

import functools
import gc

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from nibbleflow.engine.messages import Abort
from nibbleflow.engine.runner import ModelRunner
from tests.support.driver import Driver, random_tokens
from tests.support.models import copy_of, editing_json, reference_logprobs, reference_model, write_model


@pytest.fixture(scope="module")
def reference_of(tiny):
    return functools.cache(lambda family: reference_model(tiny(family)))


@pytest.fixture(scope="module")
def reference(reference_of):
    return reference_of("qwen3")


def assert_greedy(reference, prompt, output, tolerance=1e-4):
    tokens = prompt + output.tokens
    expected = reference_logprobs(reference, tokens)[len(prompt) - 1 : -1]
    chosen = expected.gather(1, torch.tensor(output.tokens, dtype=torch.long)[:, None])[:, 0]
    assert ((expected.amax(1) - chosen) < tolerance).all()
    assert output.logprobs[: len(chosen)] == pytest.approx(chosen.tolist(), abs=tolerance)


def assert_all_pages_are_released(driver):
    pool = driver.engine.scheduler.pool
    assert not pool.ref_counts.any() and pool.num_available == driver.engine.backend.limits.num_pages - 1


arrivals = st.lists(
    st.fixed_dictionaries(
        {
            "prefix_seed": st.integers(0, 1),
            "prefix_length": st.sampled_from([0, 16, 64, 65, 96]),
            "suffix_length": st.integers(1, 34),
            "new_tokens": st.integers(0, 36),
            "steps_after": st.integers(0, 4),
            "logprob_start": st.sampled_from([-1, -1, 0, 40]),
            "abort": st.sampled_from([False] * 5 + [True]),
        }
    ),
    min_size=1,
    max_size=9,
)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])  # the latter has the scheduler for states
@settings(max_examples=40)
@given(
    arrivals,
    st.sampled_from([176, 256, 4096]),
    st.sampled_from([7, 48, 512]),
    st.integers(1, 8),
    st.booleans(),
)
def test_any_schedule_gives_each_request_its_own_tokens(
    tiny, reference_of, family, arrivals, cache, chunk, running, overlap
):
    limits = {"max_total_tokens": cache, "chunked_prefill_size": chunk, "max_running_requests": running}
    driver = Driver(tiny(family), overlap=overlap, **limits)
    reference = reference_of(family)
    requests = []
    for arrival in arrivals:
        prompt = random_tokens(arrival["prefix_length"], arrival["prefix_seed"]) + random_tokens(
            arrival["suffix_length"], 99
        )
        start = min(arrival["logprob_start"], len(prompt))
        requests.append(
            (driver.submit(prompt, arrival["new_tokens"], logprobs=True, logprob_start=start), prompt, start)
        )
        for _ in range(arrival["steps_after"]):
            driver.engine.step()
        if arrival["abort"]:
            driver.engine.handle_message(Abort([requests[-1][0]]))
    for arrival, (request, prompt, start) in zip(arrivals, requests, strict=True):
        output = driver.result(request)
        assert_greedy(reference, prompt, output)
        if not arrival["abort"]:
            assert (len(output.tokens), output.finished.reason) == (arrival["new_tokens"], "length")
            rows = reference_logprobs(reference, prompt)
            expected = (
                [float(rows[i, prompt[i + 1]]) for i in range(start, len(prompt) - 1)] if start >= 0 else []
            )
            assert output.prompt_logprobs == pytest.approx(expected, abs=1e-4)
    assert_all_pages_are_released(driver)


def test_a_full_cache_preempts_instead_of_failing(tiny, reference, device):
    driver = Driver(tiny("qwen3"), device, overlap=True, max_total_tokens=256)
    prompts = [random_tokens(20, seed) for seed in range(6)]
    for prompt, output in zip(prompts, driver.generate(prompts, 100, logprobs=True), strict=True):
        assert len(output.tokens) == 100
        assert_greedy(reference, prompt, output, 1e-4 if device == "cpu" else 0.08)
    assert driver.engine.scheduler.num_preemptions > 0
    assert_all_pages_are_released(driver)


@pytest.mark.gpu
def test_a_very_large_batch_behind_two_prefixes_gets_its_own_tokens(tiny, reference):
    driver = Driver(tiny("qwen3"), "cuda", max_running_requests=1600, max_total_tokens=65_536)
    prompts = [random_tokens(96 + 80 * (i % 2), i % 2) + random_tokens(3, i + 9) for i in range(1600)]
    outputs = driver.generate(prompts, 8, logprobs=True)
    for prompt, output in list(zip(prompts, outputs, strict=True))[::41]:
        assert len(output.tokens) == 8
        assert_greedy(reference, prompt, output, 0.08)


@pytest.mark.gpu
def test_a_growing_batch_leaves_no_memory_behind(tmp_path):
    torch.cuda.empty_cache()
    driver = Driver(write_model(tmp_path, "qwen3", vocab_size=100_000), "cuda", max_running_requests=256)
    reserved = torch.cuda.memory_reserved()
    for step in range(16):
        requests = [driver.submit(random_tokens(3, step), 20) for _ in range(16)]
        driver.engine.step()
    driver.result(requests[-1])
    largest_logits = 256 * 100_000 * 4
    assert torch.cuda.memory_reserved() - reserved < largest_logits


def test_requests_that_arrive_together_compute_and_read_their_prefix_once(tiny, monkeypatch):
    driver = Driver(tiny("qwen3"))
    batches = []
    launch = driver.engine.backend.runner.launch
    monkeypatch.setattr(
        driver.engine.backend.runner, "launch", lambda b: batches.append(b.inputs) or launch(b)
    )
    # Two groups, whose members share more with each other than the 16 tokens that all have in common.
    prompts = [random_tokens(16) + random_tokens(144, i % 2 + 1) + random_tokens(5, i + 9) for i in range(8)]
    outputs = driver.generate(prompts, 3)
    assert [output.finished.cached_tokens for output in outputs] == [0, 16] + [160] * 6
    assert len(batches[0].input_ids) == 16 + 2 * 144 + 8 * 5
    assert batches[1].attention.prefixes.lengths.tolist() == [160, 160]
    assert batches[1].attention.suffixes.lengths.tolist() == [6] * 8


def test_flushing_empties_the_prefix_cache_but_not_under_running_requests(tiny):
    driver = Driver(tiny("qwen3"))
    prompt = random_tokens(40)
    request = driver.submit(prompt, 5)
    assert not driver.reply(driver.command("flush")).success
    driver.result(request)
    assert driver.generate([prompt], 1)[0].finished.cached_tokens == 32
    assert driver.reply(driver.command("flush")).success
    assert driver.generate([prompt], 1)[0].finished.cached_tokens == 0


def test_end_tokens_come_from_the_generation_config_and_the_request(tiny, tmp_path, device):
    prompt = random_tokens(9)
    (unstopped,) = Driver(tiny("qwen3"), device).generate([prompt], 12)
    early, late = list(dict.fromkeys(unstopped.tokens))[1:3]
    folder = copy_of(tiny("qwen3"), tmp_path / "model")
    with editing_json(folder / "generation_config.json") as config:
        config["eos_token_id"] = [late]
    driver = Driver(folder, device, overlap=True)
    for extra, last in (([], late), ([early], early)):
        (output,) = driver.generate([prompt], 12, ignore_eos=False, stop_token_ids=extra)
        assert (output.tokens, output.finished.reason) == (
            unstopped.tokens[: unstopped.tokens.index(last) + 1],
            "stop",
        )


@pytest.mark.parametrize("truncation", [{}, {"top_k": 7}, {"top_p": 0.4}, {"min_p": 0.3}])
def test_samples_follow_the_distribution(tiny, reference, truncation, device):
    prompt = random_tokens(3)
    driver = Driver(tiny("qwen3"), device, max_running_requests=256, cuda_graph_max_bs=1)
    requests = [driver.submit(prompt, 1, temperature=0.6, seed=seed, **truncation) for seed in range(4000)]
    counts = torch.tensor([driver.result(request).tokens[0] for request in requests]).bincount(minlength=260)
    probability, order = (
        (reference_logprobs(reference, prompt)[-1].double() / 0.6).softmax(0).sort(descending=True)
    )
    num_kept = min(
        truncation.get("top_k", 260),
        int((probability.cumsum(0) < truncation.get("top_p", 2)).sum()) + 1,
        int((probability >= truncation.get("min_p", 0) * probability[0]).sum()),
    )
    slack = device == "cuda"  # bf16 may move the edge by a token
    assert counts[order[num_kept + slack :]].sum() == 0
    inside = counts[order[: num_kept - slack]]
    expected = probability[: len(inside)] / probability[: len(inside)].sum() * inside.sum()
    assert stats.chisquare(inside.double(), expected).pvalue > 0.001


@pytest.mark.parametrize("penalties", [(0.7, 0.0, 1.0), (0.0, -1.5, 1.0), (-0.1, 0.3, 1.8)])
def test_penalties_follow_their_definition_through_preemption(tiny, reference, penalties, device):
    driver = Driver(tiny("qwen3"), device, True, max_total_tokens=128)
    frequency, presence, repetition = penalties
    prompts = [random_tokens(10, seed) for seed in range(3)]
    plain = driver.submit(prompts[0], 40, logprobs=True)
    for prompt, output in zip(
        prompts, driver.generate(prompts, 40, penalties=penalties, logprobs=True), strict=True
    ):
        logits = reference(torch.tensor([prompt + output.tokens])).logits[0, 9:-1]
        one_hot = torch.nn.functional.one_hot(torch.tensor(output.tokens), 260)
        uses = one_hot.cumsum(0) - one_hot
        logits = logits - frequency * uses - presence * (uses > 0)
        logits = (logits * repetition ** -logits.sign()).where(uses > 0, logits)
        expected = logits.log_softmax(1)
        tolerance = 1e-4 if device == "cpu" else 0.08
        assert output.logprobs == pytest.approx(expected[one_hot > 0].tolist(), abs=tolerance)
        assert output.logprobs == pytest.approx(expected.amax(1).tolist(), abs=tolerance)
    assert_greedy(reference, prompts[0], driver.result(plain), tolerance)
    assert driver.engine.scheduler.num_preemptions


def test_a_seed_gives_the_same_sample_alone_and_in_a_batch(tiny):
    driver = Driver(tiny("qwen3"))
    prompt = random_tokens(9)
    (alone,) = driver.generate([prompt], 20, temperature=1.0, seed=7)
    batch = [driver.submit(prompt, 20, temperature=1.0, seed=seed) for seed in (5, 6, 7, 8)]
    assert [driver.result(request).tokens == alone.tokens for request in batch] == [False, False, True, False]


def test_nan_fails_only_the_request_that_meets_it(tiny, reference, device):
    driver = Driver(tiny("qwen3"), device, overlap=True, max_total_tokens=128)
    driver.engine.backend.arena.live.tensors["embedding"][259] = torch.nan
    bad = driver.submit([1, 259] * 20, 8)
    good = driver.submit(random_tokens(10), 8, logprobs=True)
    assert (driver.result(bad).finished.reason, driver.result(bad).tokens) == ("error", [])
    later = driver.generate([random_tokens(10)] * 4, 8, logprobs=True)  # these reuse its pages
    for output in [driver.result(good), *later]:
        assert len(output.tokens) == 8
        assert_greedy(reference, random_tokens(10), output, 1e-4 if device == "cpu" else 0.08)


@pytest.mark.gpu
def test_an_engine_that_became_garbage_does_not_spoil_the_next_ones_graphs(tiny, reference, monkeypatch):
    graphs = Driver(tiny("qwen3"), "cuda").engine.backend.runner._graphs
    run_model = ModelRunner._run_model

    def run_model_beside_garbage(runner, forward_batch):
        if graphs:
            cycle = [graphs.popitem()]
            cycle.append(cycle)
            del cycle
            [[] for _ in range(10 * gc.get_threshold()[0])]  # enough to start a collection
        return run_model(runner, forward_batch)

    monkeypatch.setattr(ModelRunner, "_run_model", run_model_beside_garbage)
    assert graphs
    driver = Driver(tiny("qwen3"), "cuda")
    assert not graphs
    (output,) = driver.generate([random_tokens(10)], 8, logprobs=True)
    assert len(output.tokens) == 8
    assert_greedy(reference, random_tokens(10), output, 0.08)
