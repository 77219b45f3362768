"""What `quantize` says of each module's error."""

import json
from pathlib import Path

import pytest

from nibbleflow.checkpoint.pretrained.folder import open_pretrained
from nibbleflow.checkpoint.snapshot import Snapshot
from nibbleflow.quantize.calibration import load_calibration
from nibbleflow.quantize.options import Recipe
from nibbleflow.quantize.report import REPORT, QuantizationReport, read_report
from nibbleflow.quantize.run import quantize
from nibbleflow.quantize.selection import select_targets
from tests.support.architectures import ARCHITECTURES, write_architecture
from tests.support.services import cli

FIXTURE = Path(__file__).parents[1] / "compatibility/fixtures/quantization-report-2.json"


def test_gpt2s_attention_is_not_counted_as_its_mlp(tiny, tmp_path):
    quantize(
        Snapshot("gpt2", tiny("gpt2")), tmp_path / "out", Recipe("max"), load_calibration(None, 500), "cpu"
    )
    report = read_report(tmp_path / "out")
    error = {entry.module: entry.output_error for entry in report.tensors}
    for block, modules in (
        ("attention", ["attn.c_attn", "attn.c_proj"]),
        ("MLP", ["mlp.c_fc", "mlp.c_proj"]),
    ):
        means = [sum(error[f"transformer.h.{layer}.{name}"] for name in modules) / 2 for layer in (0, 1)]
        assert report.by_layer()[f"{block} outputs"] == pytest.approx(means, abs=1e-5)

    version_1 = json.loads((tmp_path / "out" / REPORT).read_text()) | {"format_version": 1}
    for entry in version_1["tensors"]:
        del entry["layer"], entry["block"]
    assert QuantizationReport.model_validate(version_1).tensors == report.tensors


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_each_architectures_modules_are_placed_in_their_blocks(tmp_path, model_type):
    source = open_pretrained(write_architecture(tmp_path / "source", model_type))
    for path, targets in select_targets(source, Recipe("max")).targets.items():
        for target in targets:
            name = target.parameters[0].removeprefix(path)
            mlp_names = ("mlp", "expert", "feed_forward", "fc", "mixer.up_proj", "mixer.down_proj")
            assert (target.block == "MLP") == any(part in name for part in mlp_names), name
            assert path.endswith(f".{target.layer}")


def test_no_output_error_is_given_where_no_text_was_read(tiny, tmp_path):
    printed = cli("quantize", tiny(), tmp_path / "out", "--recipe=max", "--weight-only", "--device=cpu")
    report = read_report(tmp_path / "out")
    assert "of the output" not in printed and report.by_layer() == report.worst(3) == {}
    assert all(entry.output_error is None and 0 < entry.weight_error < 0.2 for entry in report.tensors)


def test_a_stored_report_of_format_version_2_opens_whole():
    report = QuantizationReport.model_validate_json(FIXTURE.read_bytes())
    assert report.model_dump(mode="json") == json.loads(FIXTURE.read_bytes())
