"""What holds for Llama holds for each family that has parts or tensor names of its own."""

import pytest
import torch

from nibbleflow.kernels.portability import SWITCH, uses_portable_kernels
from tests.engine.test_deterministic import assert_batch_invariant
from tests.engine.training.test_assembler import assemble
from tests.models.test_families import assert_driver_matches
from tests.support.adapters import load
from tests.support.driver import Driver
from tests.support.models import write_tokenizer

FAMILIES = [
    "mistral",
    "smollm3",
    "phi3",
    "mixtral",
    "glm4_moe",
    "granitemoehybrid",
    "deepseek_v2",
    "deepseek_v3",
    "qwen3_5_text",
    "qwen3_next",
    "gemma3_text",
    "gemma4_text",
]
# Starting ranks takes seconds. These two have all the ways of dividing tensors that the others have.
ON_TWO_RANKS = ["phi3", "glm4_moe"]


@pytest.mark.parametrize("family", FAMILIES)
def test_online_quantization_a_reload_preemption_and_deterministic_mode(tiny, offline, family, device):
    options = {"deterministic": True, "chunked_prefill_size": 70, "max_total_tokens": 224}
    driver = Driver(tiny(family, 0), device, quantizes_online=True, **options)
    assert driver.reload(tiny(family, 1)).success
    cold = Driver(offline(family, 1), device, **options)
    assert (driver.checksum(), driver.signature()) == (cold.checksum(), cold.signature())
    assert_driver_matches(driver, offline(family, 1), device, new_tokens=50)
    assert driver.engine.scheduler.num_preemptions
    assert_batch_invariant(driver, 3)


@pytest.fixture
def portable_kernels(monkeypatch):
    from nibbleflow.kernels.launch_gpu import supports_pdl

    def forget():
        uses_portable_kernels.cache_clear()
        supports_pdl.cache_clear()

    monkeypatch.setenv(SWITCH, "1")
    forget()
    yield
    forget()


@pytest.mark.gpu
@pytest.mark.usefixtures("portable_kernels")
@pytest.mark.parametrize("deterministic", [False, True])
def test_the_kernels_for_other_cards(tiny, offline, deterministic):
    driver = Driver(tiny("glm4_moe", 0), "cuda", quantizes_online=True, deterministic=deterministic)
    assert "portable" in driver.engine.backend.execution["products"]
    assert driver.reload(tiny("glm4_moe", 1)).success
    assert_driver_matches(driver, offline("glm4_moe", 1), "cuda")
    if deterministic:
        assert_batch_invariant(driver, 3)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_names_of_transformers_model_are_read_in_a_push_and_on_disk(tiny, tmp_path, family):
    assert_transformers_names_are_read(tiny(family), tmp_path)


def assert_transformers_names_are_read(folder, tmp_path):
    driver = Driver(folder, engine="builtin")
    model = load(folder)
    arena = driver.engine.backend.arena
    assert torch.equal(assemble(arena, [model.state_dict().items()]), arena.live.buffer)
    model.save_pretrained(tmp_path, save_original_format=False)
    write_tokenizer(tmp_path)
    assert Driver(tmp_path, engine="builtin").checksum() == driver.checksum()


@pytest.mark.parametrize(
    "family",
    [pytest.param(each, marks=() if each in ON_TWO_RANKS else pytest.mark.slow) for each in FAMILIES],
)
def test_two_ranks(tiny, offline, family, device):
    options = {"tp_size": 2, "share_gpu": True, "mem_fraction_static": 0.1, "chunked_prefill_size": 70}
    with Driver(tiny(family, 1), device, quantizes_online=True, **options) as driver:
        assert_driver_matches(driver, offline(family, 1), device)
