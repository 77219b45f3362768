"""The tokenizer is the whole folder, and two of them are compared by what they do."""

import subprocess
import sys

import pytest

from nibbleflow.checkpoint.snapshot import Snapshot
from nibbleflow.checkpoint.tokenizer import load_tokenizer, read_tokenizer, tokenizer_identity
from nibbleflow.checkpoint.tokenizer_identity import identify, identity_difference, show_difference
from nibbleflow.checkpoint.verify import verify
from nibbleflow.errors import CheckpointError
from nibbleflow.quantize.calibration import load_calibration
from nibbleflow.quantize.options import Recipe
from nibbleflow.quantize.run import quantize
from tests.support import saves
from tests.support.models import VOCABULARY, copy_of, editing_json
from tests.support.services import cli


@pytest.fixture
def folder(tiny, tmp_path):
    return copy_of(tiny(), tmp_path / "model")


def test_a_tokenizer_that_transformers_saved_again_is_the_same_one(folder, tiny):
    saves.saved_again(folder, model_max_length=77, padding_side="left")
    assert (folder / "tokenizer.json").read_bytes() != (tiny() / "tokenizer.json").read_bytes()
    assert tokenizer_identity(folder) == tokenizer_identity(tiny())


@pytest.mark.parametrize(
    ("change", "aspect", "example"),
    [
        (lambda old: old.replace('"</s>"', '"<e>"'), "other tokens", "token 1 is '<e>', not '</s>'"),
        (
            lambda old: old.replace('"normalizer":null', '"normalizer":{"type":"NFKC"}'),
            "splits",
            "has the tokens",
        ),
        (lambda old: old.replace('"rstrip":false', '"rstrip":true'), "splits", "'a <s> b<s>c"),
        (
            lambda old: old.replace('"special":true', '"special":false'),
            "other text",
            "the same tokens read '<s>'",
        ),
    ],
)
def test_a_real_difference_is_shown(tmp_path, change, aspect, example):
    old = saves.byte_level(tmp_path)
    new = type(old).from_str(change(old.to_str()))
    assert aspect in identity_difference(identify(old), identify(new))
    assert example in show_difference(old, new)


def test_an_identity_from_0_3_is_not_taken_for_another_tokenizer(tiny):
    assert identity_difference("0123456789abcdef", tokenizer_identity(tiny())) is None
    assert identity_difference("0123456789abcdef", "fedcba9876543210")


def test_added_tokens_that_only_the_configuration_lists(folder):
    with editing_json(folder / "tokenizer_config.json") as config:
        config["added_tokens_decoder"] = {"257": {"content": "<tool>"}}
    assert len(load_tokenizer(folder).encode("a<tool>b").ids) == 3


def test_infinity_in_either_configuration(folder):
    for name in ("config.json", "tokenizer_config.json"):
        with editing_json(folder / name) as config:
            config["time_step_limit"] = [0, float("inf")]
    assert verify(folder).summary.vocab_size == VOCABULARY


def test_a_turn_that_ends_in_no_stop_token_is_warned_of(folder):
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}<eot>{% endfor %}")
    with editing_json(folder / "tokenizer_config.json") as config:
        config["additional_special_tokens"] = ["<eot>"]
    assert "Add 257 to eos_token_id" in cli("verify", folder)
    (folder / "generation_config.json").write_text('{"eos_token_id": 257}')
    assert cli("verify", folder, "--json")["warnings"] == []


def test_a_cut_file_is_named_and_code_is_never_run(folder):
    (folder / "tokenization_own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    with editing_json(folder / "tokenizer_config.json") as config:
        config["auto_map"] = {"AutoTokenizer": [None, "tokenization_own.Own"]}
    assert "never run" in read_tokenizer(folder).warnings[0] and not (folder / "ran").exists()
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<e')
    with pytest.raises(CheckpointError, match=r"tokenizer_config\.json: not valid JSON"):
        read_tokenizer(folder)


def test_named_templates_code_and_processors_are_carried_along(folder, store, tmp_path):
    saves.in_a_subfolder(folder)
    (folder / "tokenization_own.py").write_text("class Own: ...")
    (folder / "preprocessor_config.json").write_text("{}")
    quantize(
        Snapshot("source", folder), tmp_path / "out", Recipe("max", (), True), load_calibration(None), "cpu"
    )
    version = cli("push", tmp_path / "out", "--name", "named", "--store", store, "--json")["version"]
    cli("pull", f"named@{version}", tmp_path / "pulled", "--store", store)
    for name in (
        "additional_chat_templates/tool_use.jinja",
        "tokenization_own.py",
        "preprocessor_config.json",
    ):
        assert (tmp_path / "pulled" / name).read_bytes() == (folder / name).read_bytes()


def test_the_front_process_imports_neither_transformers_nor_torch(tiny):
    script = f"""
import sys, pathlib
from nibbleflow.engine.server import serve
serve.load_tokenizer(pathlib.Path({str(tiny())!r}))
sys.exit(bool({{"torch", "transformers"}} & sys.modules.keys()))
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
