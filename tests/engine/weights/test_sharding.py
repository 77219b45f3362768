"""Every parameter says how it is divided among ranks."""

import pytest

from nibbleflow.checkpoint.description import describe
from nibbleflow.models.sharding import Rank
from tests.support.models import FAMILIES


@pytest.mark.parametrize("family", FAMILIES)
def test_a_rank_holds_less_of_exactly_the_parameters_that_are_sliced(tiny, family):
    model = describe(tiny(family)).architecture
    for whole, local in zip(model.parameters(), model.parameters(Rank(1, 2)), strict=True):
        row_slices, column_slices = local.slices(0)
        assert bool(row_slices) == (local.rows < whole.rows), local.name
        assert bool(column_slices) == (local.columns != whole.columns), local.name
