from functools import cache

import pytest

from nibbleflow.checkpoint.snapshot import Snapshot
from nibbleflow.quantize.calibration import load_calibration
from nibbleflow.quantize.options import Recipe
from nibbleflow.quantize.run import quantize
from tests.support.architectures import write_architecture


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """Return a function (model_type, seed) -> (NVFP4 export, its source). Tests share the folders."""

    @cache
    def export(model_type, seed=0):
        root = tmp_path_factory.mktemp(model_type)
        source = write_architecture(root / "source", model_type, seed)
        quantize(Snapshot("m", source), root / "export", Recipe("max"), load_calibration(None, 600), "cpu")
        return root / "export", source

    return export
