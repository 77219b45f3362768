"""A load reads each byte about once, in units of bounded size."""

import torch

from nibbleflow.checkpoint.folder import open_checkpoint
from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.parallel.group import TensorParallelGroup
from nibbleflow.engine.weights import plan
from nibbleflow.engine.weights.layout import Layout
from tests.support.models import write_model


def test_experts_that_are_sorted_by_name_are_read_once(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "UNIT_BYTES", 1 << 20)
    monkeypatch.setattr(plan, "HASH_BLOCK", 1 << 16)  # larger than one expert's matrix, as in real models
    checkpoint = open_checkpoint(write_model(tmp_path, "qwen3_moe", num_experts=32, num_hidden_layers=4))
    place = TensorParallelGroup().place
    layout = Layout(checkpoint.description, place, torch.float32, False, EngineOptions())
    units = plan.plan_units(checkpoint, layout, torch.device("cpu"))
    sizes = [len(unit.blocks) * plan.HASH_BLOCK for unit in units]
    assert checkpoint.size <= sum(sizes) < 1.1 * checkpoint.size
    assert max(sizes) < checkpoint.size / 3
