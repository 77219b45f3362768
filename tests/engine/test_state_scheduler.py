"""A gated delta net's state is saved where prompts part, and a saved state never changes a reply."""

import pytest

from nibbleflow.engine.backends.backend import MIN_SNAPSHOTS
from nibbleflow.errors import NibbleflowError
from tests.engine.test_scheduler import assert_greedy
from tests.support.driver import Driver, random_tokens
from tests.support.models import reference_model

FAMILY = "qwen3_5_text"


@pytest.fixture(scope="module")
def reference(tiny):
    return reference_model(tiny(FAMILY))


def ask(driver, reference, prompts, device="cpu"):
    """Check the replies to prompts that arrive together, and return how many tokens each found cached."""
    outputs = driver.generate(prompts, 4, logprobs=True)
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_greedy(reference, prompt, output, 2e-4 if device == "cpu" else 0.08)
    return [output.finished.cached_tokens for output in outputs]


def after(prefix, *seeds):
    return [prefix + random_tokens(7, 100 + seed) for seed in seeds]


def test_requests_that_arrive_together_compute_their_prefix_once(tiny, reference, device):
    driver = Driver(tiny(FAMILY), device, overlap=True)
    prefix = random_tokens(150)
    assert ask(driver, reference, after(prefix, *range(6)), device) == [0] + [144] * 5
    assert ask(driver, reference, after(prefix, 6), device) == [144]


def test_requests_that_arrive_apart_share_their_prefix_from_the_third_on(tiny, reference):
    driver = Driver(tiny(FAMILY))
    cached = [ask(driver, reference, after(random_tokens(100), seed)) for seed in range(3)]
    assert cached == [[0], [0], [96]]


def test_a_chat_reuses_all_but_its_previous_turn(tiny, reference):
    driver = Driver(tiny(FAMILY))
    cached = [ask(driver, reference, [random_tokens(65 * turns)]) for turns in (1, 2, 3, 4)]
    assert cached == [[0], [0], [64], [128]]


def test_a_prompt_that_parts_before_the_saved_state_does_not_use_it(tiny, reference):
    driver = Driver(tiny(FAMILY))
    prefix = random_tokens(150)
    ask(driver, reference, after(prefix, 0, 1))
    assert ask(driver, reference, after(prefix[:100], 2)) == [0]
    assert ask(driver, reference, [*after(prefix[:100], 3), *after(prefix, 4)]) == [96, 144]


def test_the_least_recently_used_state_makes_room(tiny, reference):
    driver = Driver(tiny(FAMILY))
    *older, newest = (random_tokens(48, seed) for seed in range(MIN_SNAPSHOTS + 1))
    for prefix in older:
        ask(driver, reference, after(prefix, 0, 1))
    assert ask(driver, reference, after(older[0], 2)) == [48]
    assert ask(driver, reference, after(newest, 0, 1)) == [0, 48]
    assert ask(driver, reference, after(older[0], 3)) == [48]
    assert ask(driver, reference, after(older[1], 3)) == [0]


def test_more_shared_prefixes_at_once_than_there_are_snapshots(tiny, reference):
    prompts = [each for seed in range(MIN_SNAPSHOTS + 3) for each in after(random_tokens(48, seed), 0, 1)]
    cached = ask(Driver(tiny(FAMILY), overlap=True), reference, prompts)
    assert cached.count(48) >= MIN_SNAPSHOTS


def test_without_the_prefix_cache_no_state_is_shared(tiny, reference):
    driver = Driver(tiny(FAMILY), disable_radix_cache=True)
    assert ask(driver, reference, after(random_tokens(100), 0, 1, 2)) == [0, 0, 0]


def test_saved_states_go_with_the_old_weights_and_with_released_memory(tiny, reference, device):
    driver = Driver(tiny(FAMILY, 1), device, enable_memory_saver=True)
    prompts = after(random_tokens(100), 0, 1)
    driver.generate(prompts, 2)
    assert driver.reload(tiny(FAMILY)).success
    assert ask(driver, reference, prompts, device) == [0, 96]
    assert driver.call("release_memory", tags=["kv_cache"]).success
    assert driver.call("resume_memory", tags=["kv_cache"]).success
    assert ask(driver, reference, prompts, device) == [0, 96]


def test_states_that_do_not_fit_limit_the_running_requests(tiny, reference, monkeypatch, caplog):
    state_bytes = 6 * 32 * 48 * 4
    monkeypatch.setattr("nibbleflow.engine.backends.cpu.DEFAULT_CACHE_BYTES", 12 * state_bytes)
    driver = Driver(tiny(FAMILY), max_total_tokens=None)
    assert driver.engine.backend.limits.max_running_requests < 6
    assert "limit the running requests" in caplog.text
    ask(driver, reference, after([], *range(8)))
    monkeypatch.setattr("nibbleflow.engine.backends.cpu.DEFAULT_CACHE_BYTES", 4 * state_bytes)
    with pytest.raises(NibbleflowError, match="no room for the requests' states"):
        Driver(tiny(FAMILY), max_total_tokens=None)
