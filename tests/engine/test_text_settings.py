"""Where replies end, and what a reload does to the tokenizer and the chat template, on both engines."""

import shutil

import pytest

from nibbleflow.checkpoint.tokenizer import load_tokenizer
from tests.support import saves
from tests.support.driver import Driver, random_tokens
from tests.support.models import CHAT_TEMPLATE, END, copy_of, editing_json

PROMPT = random_tokens(9)


@pytest.fixture(params=["builtin", "reference"])
def driver(request, tiny):
    with Driver(tiny(), engine=request.param) as driver:
        yield driver


@pytest.fixture
def update(tiny, tmp_path):
    return copy_of(tiny(seed=1), tmp_path / "update")


def reply_tokens(driver):
    return driver.generate([PROMPT], 8, ignore_eos=False)[0].tokens


def test_a_reply_ends_at_the_eos_token_that_only_the_tokenizer_names(driver, tiny, tmp_path):
    unstopped = reply_tokens(driver)
    tuned = copy_of(tiny(), tmp_path / "tuned")
    with editing_json(tuned / "tokenizer_config.json") as config:
        config["eos_token"] = load_tokenizer(tiny()).id_to_token(unstopped[2])
    with Driver(tuned, engine=driver.engine.info["engine"]) as tuned_driver:
        assert reply_tokens(tuned_driver) == unstopped[: unstopped.index(unstopped[2]) + 1]
        assert tuned_driver.reload(tiny(), keep_tokenizer=True).success
        assert len(reply_tokens(tuned_driver)) <= 3 < len(unstopped)


def test_a_tokenizer_that_was_saved_again_needs_no_restart(driver, update):
    saves.saved_again(update)
    reply = driver.reload(update)
    assert reply.success and reply.details["warnings"] == []


def test_a_reload_may_keep_the_engines_tokenizer(driver, update):
    (update / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with editing_json(update / "tokenizer.json") as tokenizer:
        tokenizer["added_tokens"][0]["content"] = "<stop>"
    reply = driver.reload(update)
    assert reply.details["restart_needed"] and f"token {END} is '<stop>', not '<end>'" in reply.message
    (update / "tokenizer.json").unlink()
    assert "keep_tokenizer" in driver.reload(update).message
    assert driver.reload(update, keep_tokenizer=True).success and driver.chat["template"] == CHAT_TEMPLATE


@pytest.mark.parametrize(
    ("template", "cause"), [(None, "missing"), ("", "empty"), (CHAT_TEMPLATE[:40], "fails on a simple chat")]
)
def test_a_missing_empty_or_cut_template_leaves_the_old_one(driver, update, template, cause):
    (update / "chat_template.jinja").unlink()
    if template is not None:
        (update / "chat_template.jinja").write_text(template)
    reply = driver.reload(update)
    assert reply.success and reply.details["kept_chat_template"] and cause in reply.details["warnings"][-1]
    assert driver.chat["template"] == CHAT_TEMPLATE


def test_a_template_that_is_cut_between_two_blocks_is_noticed_too(driver, update, tiny):
    (update / "chat_template.jinja").write_text(f"{CHAT_TEMPLATE}assistant:")
    assert driver.reload(update).details["warnings"] == []
    assert "only the beginning" in driver.reload(tiny()).details["warnings"][0]
    assert driver.chat["template"].endswith("assistant:")


def test_a_stop_token_that_a_reload_loses_is_named(driver, update, tiny):
    (update / "generation_config.json").write_text('{"eos_token_id": 7}')
    assert driver.reload(update).details["warnings"] == []
    assert "no longer end at the tokens [7]" in driver.reload(tiny()).details["warnings"][0]


def test_a_partial_update_may_hold_some_of_the_engines_tokenizer_files(update, tmp_path):
    with editing_json(update / "tokenizer_config.json") as config:
        config["added_tokens_decoder"] = {"257": {"content": "<tool>"}}
    (part := tmp_path / "part").mkdir()
    for name in ("model.safetensors", "tokenizer.json"):
        shutil.copy(update / name, part)
    with Driver(update) as driver:
        assert driver.reload(part, partial=True).success
