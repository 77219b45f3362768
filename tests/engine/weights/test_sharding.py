"""Every parameter says how it is divided among ranks."""

import pytest

from nibbleflow.checkpoint.description import describe
from nibbleflow.engine.weights.sharding import ModelShard
from nibbleflow.errors import UnsupportedError
from nibbleflow.models.parameters import Parameter, parameters
from tests.support.models import FAMILIES


@pytest.mark.parametrize("family", FAMILIES)
def test_a_rank_holds_less_of_exactly_the_parameters_that_are_sliced(tiny, family):
    model = describe(tiny(family)).architecture
    shard = ModelShard(model, 1, 2)
    for whole, local in zip(parameters(model), parameters(shard.model), strict=True):
        row_slices, column_slices = shard.slices(local, 0)
        assert bool(row_slices) == (local.rows < whole.rows), local.name
        assert bool(column_slices) == (local.columns != whole.columns), local.name


def test_a_parameter_without_a_rule_is_refused(tiny):
    shard = ModelShard(describe(tiny()).architecture, 0, 2)
    with pytest.raises(UnsupportedError, match=r"0\.shared_expert has no rule"):
        shard.slices(Parameter("0.shared_expert", (("model.layers.0.mlp.shared", 64),), 128), 0)
