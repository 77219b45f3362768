"""The Markdown summary of a release, as a renderer reads it."""

import pytest
from hypothesis import given, settings

from nibbleflow.evaluate import markdown
from nibbleflow.evaluate.gate import Check
from nibbleflow.evaluate.results import Release, Result
from tests.compatibility.test_stored_formats import unpack
from tests.support.markdown import code_blocks, hostile_texts, one_line, outline, shown_texts


def stored_release(registry):
    documents = registry.results("tiny", registry.resolve("tiny", "production").version)
    result = documents.require(documents.names()[-1], Result)
    return Release(
        result=result, promoted=True, checkpoint_url="c", result_url="r", report_url="s3://b/r.html"
    )


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return stored_release(unpack("0.3", tmp_path_factory.mktemp("store")))


def with_text(release, text):
    """Put one text wherever a user's own can appear."""
    changed = release.model_copy(deep=True, update={"report_url": text})
    result = changed.result
    result.name = result.model = result.source.dataset = text
    verdict = result.verdict
    verdict.checks = [Check(name=text, outcome="fail", reason=text)]
    verdict.warning = verdict.next_reason = verdict.next_command = text
    return changed


@pytest.mark.parametrize("store", ["0.1", "0.3"])
def test_the_summary_gives_the_verdict_each_check_once_and_the_report(tmp_path, store):
    release = stored_release(unpack(store, tmp_path))
    verdict = release.result.verdict
    texts = shown_texts(markdown.summary_markdown(release))
    assert texts[0] == f"Pass: tiny@{release.result.version}"
    for reason in [check.reason for check in verdict.checks] or [verdict.reason]:
        assert texts.count(reason) == 1
    assert all(check.name in texts for check in verdict.checks)
    assert texts[texts.index("Report") + 1] == "s3://b/r.html"


def test_the_command_that_promotes_a_pass_can_be_copied(release):
    command = "nibbleflow promote tiny@0123456789ab --store 'a store'"
    summary = markdown.summary_markdown(release.model_copy(update={"promote_command": command}))
    assert [block.strip() for block in code_blocks(summary)] == [command]
    assert summary.count("nibbleflow promote") == 1


@settings(max_examples=400)
@given(text=hostile_texts)
def test_any_text_is_shown_as_it_is(text):
    escaped = markdown.escape(text)
    assert "".join(shown_texts(escaped)) == one_line(text)
    assert outline(escaped) in ([], outline("word"))
    assert shown_texts(markdown.table(["a", "b"], [[text, "end"]])) == ["a", "b", one_line(text), "end"]


@given(text=hostile_texts.filter(one_line))
def test_a_users_text_changes_nothing_but_the_summarys_words(release, text):
    summary = markdown.summary_markdown(with_text(release, text))
    assert outline(summary) == outline(markdown.summary_markdown(with_text(release, "word")))
    assert shown_texts(summary).count(one_line(text)) >= 5
    assert [one_line(block.replace("\ufffd", " ")) for block in code_blocks(summary)] == [one_line(text)]


def test_ordinary_sentences_stay_readable():
    sentence = "the source's drop is -0.5 points (1,319 questions, 95.0%), within the one-sided W4A16 bound."
    assert markdown.escape(sentence) == sentence
