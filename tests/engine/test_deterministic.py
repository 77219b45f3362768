"""With --enable-deterministic-inference, a request's output depends on nothing but the request."""

import random

import pytest
import torch

from tests.models.test_families import assert_driver_matches
from tests.support.driver import Driver, random_tokens
from tests.support.models import as_awq, write_model

SAMPLING_PARAMS = [
    {},
    {"temperature": 0.8},
    {"temperature": 1.2, "top_p": 0.7, "top_k": 40, "min_p": 0.01},
    {"temperature": 1.0, "penalties": (0.5, 0.2, 1.3), "logprob_start": 3},
]


def make_workload(count):
    """Return requests with three shared prefixes, of lengths that end anywhere in a page or a block."""
    rng = random.Random(0)
    prompts = [
        random_tokens(rng.choice([0, 70, 150]), i % 3) + random_tokens(rng.randint(1, 40), i + 9)
        for i in range(count)
    ]
    return [
        (prompt, rng.randint(1, 20), SAMPLING_PARAMS[i % 4] | {"seed": i}) for i, prompt in enumerate(prompts)
    ]


def run_workload(driver, workload, order, batch_size):
    outputs = {}
    for start in range(0, len(order), batch_size):
        submitted = {
            i: driver.submit(*workload[i][:2], logprobs=True, **workload[i][2])
            for i in order[start : start + batch_size]
        }
        outputs |= {i: driver.result(request) for i, request in submitted.items()}
    return [
        (outputs[i].tokens, outputs[i].logprobs, outputs[i].prompt_logprobs) for i in range(len(workload))
    ]


def assert_batch_invariant(driver, count):
    workload = make_workload(count)
    order = list(range(count))
    cold = run_workload(driver, workload, order, count)
    random.Random(1).shuffle(order)
    assert run_workload(driver, workload, order, 5) == cold
    assert driver.call("flush").success and run_workload(driver, workload, order, 1) == cold
    return cold


@pytest.fixture
def three_threads():
    """Use three threads, which split tensors in the middle of rows, which changes how torch rounds."""
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("family", "nvfp4"), [("qwen2", True), ("qwen3_moe", True), ("granitemoe", False), ("gpt2", False)]
)
def test_batch_order_cache_chunks_and_preemption_change_no_bit(tiny, family, nvfp4, device):
    folder = tiny(family, nvfp4=nvfp4)
    count = 12 if device == "cpu" else 200
    large_cache = Driver(
        folder, device, deterministic=True, max_running_requests=count, max_total_tokens=65536
    )
    expected = assert_batch_invariant(large_cache, count)
    assert_driver_matches(large_cache, folder, device)
    small_cache = Driver(
        folder,
        device,
        True,
        deterministic=True,
        max_total_tokens=256,
        chunked_prefill_size=23,
        disable_cuda_graph=True,
    )
    assert run_workload(small_cache, make_workload(count), range(count), count) == expected


def test_a_preempted_request_is_recomputed_to_the_same_bits(tiny, device):
    workload = [(random_tokens(20, i), 70, {"temperature": 1.0, "seed": i}) for i in range(4)]
    driver = Driver(tiny("qwen3"), device, deterministic=True, max_total_tokens=192, disable_radix_cache=True)
    assert run_workload(driver, workload, range(4), 4) == run_workload(driver, workload, range(4), 1)
    assert driver.engine.scheduler.num_preemptions


def test_odd_widths_on_several_threads(tmp_path, three_threads):
    assert_batch_invariant(
        Driver(write_model(tmp_path, intermediate_size=1003, vocab_size=1501), deterministic=True), 8
    )


def test_awq_with_an_fp8_cache(tiny, tmp_path, device):
    folder = as_awq(tiny("qwen3_moe"), tmp_path / "awq")
    assert_batch_invariant(Driver(folder, device, deterministic=True, kv_cache_dtype="fp8_e4m3"), 8)


def test_the_ordinary_mode_would_fail_this(tiny, device):
    with pytest.raises(AssertionError):
        assert_batch_invariant(Driver(tiny("qwen2"), device), 12)
