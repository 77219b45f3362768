"""The benchmarks' imports, since most need a GPU to run, their checkpoints, and their client."""

import ast
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from benchmarks import server, synthetic
from benchmarks.loads import Load, Question
from nibbleflow.checkpoint.verify import verify
from tests.support.engine import ONE_SERVER, metrics
from tests.support.models import all_tensors
from tests.support.scripted import serving

SCRIPTS = sorted((Path(__file__).parents[1] / "benchmarks").glob("*.py"))
LOAD = Load([Question([1, 2, 3], 130), Question([1, 2, 4], 5)], 135, shared_prefix=[1, 2], is_sampled=True)


def names_bound_in(module):
    """Read the names that a module binds from its source, since it may need the GPU libraries."""
    tree = ast.parse(Path(find_spec(module).origin).read_text())
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_every_import_from_this_repository_exists(script):
    for node in ast.walk(ast.parse(script.read_text())):
        if not isinstance(node, ast.ImportFrom) or not node.module.startswith(("nibbleflow", "benchmarks")):
            continue
        is_package = find_spec(node.module).submodule_search_locations is not None
        for alias in node.names:
            if is_package:
                assert find_spec(f"{node.module}.{alias.name}") or hasattr(
                    import_module(node.module), alias.name
                )
            else:
                assert alias.name in names_bound_in(node.module)


@pytest.mark.parametrize("changes", [{}, {"quantization_config": synthetic.AWQ}], ids=["nvfp4", "awq"])
def test_a_synthetic_checkpoint_is_sound_and_filled(tmp_path, changes):
    folder = synthetic.write_checkpoint(tmp_path / "model", 0, 1, num_experts=8, vocab_size=256, **changes)
    assert verify(folder).summary.quantization
    assert all(tensor.view(-1).view(torch.uint8).any() for tensor in all_tensors(folder).values())


@ONE_SERVER
def test_a_rate_comes_from_whole_runs_after_a_shorter_one(engine, http):
    before = metrics(http)["generation_tokens_total"]
    assert server.rate(engine.url, LOAD, trials=2) > 0
    warm_up = 1 + server.WARMUP_TOKENS + 5
    assert metrics(http)["generation_tokens_total"] - before == warm_up + 2 * (1 + 135)


@pytest.mark.parametrize(
    ("is_flushed", "reason"), [(False, "could not empty its prefix cache"), (True, "numbers of tokens")]
)
def test_a_run_that_would_flatter_a_server_gives_no_rate(is_flushed, reason):
    reply = {"success": is_flushed, "usage": {"completion_tokens": 1}}
    with serving(lambda *_: (200, reply)) as url, pytest.raises(RuntimeError, match=reason):
        server.rate(url, LOAD, api=server.VllmApi())
