"""The MTP layer drafts what transformers' does, changes no output, and reloads with its model."""

import pytest

from nibbleflow.errors import CheckpointError
from tests.support.driver import Driver, random_tokens
from tests.support.models import copy_of, editing_tensors, quantized_offline
from tests.support.mtp import chain, reference_drafts, write_with_mtp

pytestmark = pytest.mark.usefixtures("always_draft")
NEXTN = {"speculative_algorithm": "NEXTN", "overlap": True}


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mtp") / "trained"
    write_with_mtp(tiny("glm4_moe"), folder, is_trained=True)
    return folder


def record_drafts(driver):
    """Return a list that will get each request's tokens with the drafts for them."""
    seen = []
    drafter = driver.engine.backend.runner.mtp
    draft = drafter.draft

    def recording(table, slots, *rest):
        drafts = draft(table, slots, *rest)
        for slot, tokens in zip(slots, drafts, strict=True):
            seen.append((table.token_ids[slot, : table.num_tokens[slot]].tolist(), tokens.tolist()))
        return drafts

    drafter.draft = recording
    return seen


def accept_rate(driver, **sampling):
    outputs = driver.generate([chain(start, 12) for start in range(3)], 40, **sampling)
    return sum(each.finished.num_correct_drafts for each in outputs) / sum(
        each.finished.num_drafts for each in outputs
    )


@pytest.mark.parametrize(("family", "tp_size"), [("deepseek_v3", 1), ("glm4_moe", 1), ("deepseek_v3", 2)])
def test_the_drafts_are_those_of_transformers(tiny, family, tp_size, tmp_path):
    model, mtp = write_with_mtp(tiny(family), tmp_path / "model")
    with Driver(tmp_path / "model", chunked_prefill_size=16, tp_size=tp_size, **NEXTN) as driver:
        seen = record_drafts(driver)
        driver.generate([random_tokens(37), random_tokens(9, 1)], 9)
    assert sum(len(drafts) == 3 for _, drafts in seen) >= 6
    assert [drafts for _, drafts in seen] == [
        reference_drafts(model, mtp, tokens, len(drafts)) for tokens, drafts in seen
    ]


def test_the_drafts_stay_those_of_transformers_behind_accepted_ones(tiny, tmp_path):
    model, mtp = write_with_mtp(tiny("deepseek_v3"), tmp_path / "model")
    prompt = random_tokens(20)
    (expected,) = Driver(tmp_path / "model").generate([prompt], 30)
    driver = Driver(tmp_path / "model", **NEXTN)
    seen = record_drafts(driver)
    drafter = driver.engine.backend.runner.mtp
    draft = drafter.draft

    def make_two_right(*arguments):
        (drafts,) = draft(*arguments)
        drafts[:2] = (prompt + expected.tokens)[len(seen[-1][0]) :][: len(drafts[:2])]
        return [drafts]

    drafter.draft = make_two_right
    (actual,) = driver.generate([prompt], 30)
    assert actual.tokens == expected.tokens and actual.finished.num_correct_drafts >= 18
    assert all(drafts == reference_drafts(model, mtp, tokens, len(drafts)) for tokens, drafts in seen)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "seed": 1}])
def test_a_trained_layer_is_mostly_right_and_changes_no_bit(trained, sampling, device):
    options = {"deterministic": True, "max_total_tokens": 128}  # which preempts
    prompts = [chain(start, 12) for start in range(4)]
    expected = Driver(trained, device, **options).generate(prompts, 40, logprobs=True, **sampling)
    driver = Driver(trained, device, **options, **NEXTN)
    actual = driver.generate(prompts, 40, logprobs=True, **sampling)
    assert [(each.tokens, each.logprobs) for each in actual] == [
        (each.tokens, each.logprobs) for each in expected
    ]
    assert driver.engine.scheduler.num_preemptions and accept_rate(driver, **sampling) > 0.6


def test_the_layer_reloads_with_its_model(tiny, trained, tmp_path, device):
    with editing_tensors(copy_of(trained, tmp_path / "spoilt")) as tensors:
        tensors["model.layers.2.eh_proj.weight"].normal_()
    driver = Driver(tmp_path / "spoilt", device, **NEXTN)
    assert accept_rate(driver) < 0.3
    assert driver.reload(trained).success
    assert accept_rate(driver) > 0.8 and driver.checksum() == Driver(trained, device, **NEXTN).checksum()
    refusal = driver.reload(tiny("glm4_moe"))
    assert not refusal.success and "eh_proj" in refusal.message and accept_rate(driver) > 0.8


def test_an_export_keeps_the_layer_as_online_quantization_does(trained, tmp_path, device):
    driver = Driver(quantized_offline(trained, tmp_path / "export"), device, **NEXTN)
    assert accept_rate(driver) > 0.8
    assert driver.checksum() == Driver(trained, device, quantizes_online=True, **NEXTN).checksum()


def test_a_checkpoint_without_its_declared_layer_is_refused(tiny):
    with pytest.raises(CheckpointError, match=r"enorm.*missing"):
        Driver(tiny("deepseek_v3"), **NEXTN)
