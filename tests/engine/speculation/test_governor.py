"""Drafts are used only where they pay, on a simulated clock."""

import pytest

from nibbleflow.engine.speculation.governor import Governor


def speedup(governor, num_requests, tokens_each, cost, steps=1000):
    """Play steps that take 1 s without drafts and `cost` with them. Return one request's rate."""
    tokens = 0
    seconds = 0
    for _ in range(steps):
        if governor.allows_drafts(num_requests):
            governor.record_drafts(num_requests, tokens_each * num_requests, cost)
            tokens += tokens_each
            seconds += cost
        else:
            governor.record_plain(num_requests, 1)
            tokens += 1
            seconds += 1
    return tokens / seconds


@pytest.mark.parametrize(("tokens_each", "cost"), [(1, 1.3), (2, 2.5), (2, 1.5), (8, 1.2)])
def test_it_comes_close_to_the_better_way(tokens_each, cost):
    assert speedup(Governor(), 4, tokens_each, cost) > 0.94 * max(1, tokens_each / cost)


def test_each_batch_size_is_judged_by_itself():
    governor = Governor()
    speedup(governor, 1, 3, 1.2, 100)
    assert speedup(governor, 64, 2, 2.5, 100) > 0.94
    assert speedup(governor, 1, 3, 1.2, 100) == pytest.approx(2.5)


def test_drafts_come_back_after_a_stall_and_when_the_text_changes():
    governor = Governor()
    speedup(governor, 1, 1, 1.3, 100)
    governor.record_drafts(1, 1, 1000)
    assert speedup(governor, 1, 4, 1.3, 200) > 2.5
