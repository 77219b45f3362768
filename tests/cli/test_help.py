"""What --help shows."""

import re
import shlex
from itertools import takewhile

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from nibbleflow.cli.examples import EXAMPLES
from nibbleflow.cli.main import app

COMMANDS = get_command(app).commands


@pytest.fixture(autouse=True)
def narrow_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def help_of(name):
    command = COMMANDS[name]
    return command.get_help(command.context_class(command, info_name=f"nibbleflow {name}"))


def commands_in(examples):
    """Split examples as a shell would, leaving out comments and redirections."""
    lines = [shlex.split(line, comments=True) for line in examples.replace("\\\n", "").splitlines()]
    return [list(takewhile(lambda word: word != ">", words)) for words in lines if words]


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_ends_with_examples_that_parse(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "release.toml").write_text('model = "owner/model"\nname = "m"\n')  # read while parsing
    examples = commands_in(help_of(name).partition("\nExamples:\n")[2])
    assert examples == commands_in(EXAMPLES[name]) != []
    for words in examples:
        assert words[:2] == ["nibbleflow", name]
        assert not COMMANDS[name].make_context(name, words[2:]).args


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_explains_every_flag_within_80_columns(name):
    text = help_of(name)
    assert max(map(len, text.splitlines())) <= 80
    assert "<bool>" not in text
    for parameter in COMMANDS[name].params:
        if parameter.hidden:
            assert parameter.opts[0] not in text
            continue
        assert parameter.help.endswith(".")
        assert " ".join(parameter.help.split()) in " ".join(text.split())
        if parameter.param_type_name == "option":
            assert {*parameter.opts, *parameter.secondary_opts} <= set(re.findall(r"-[\w-]+", text))


def test_defaults_and_variables_are_given_in_sentences():
    text = " ".join((help_of("serve") + help_of("quantize")).split())
    assert text.startswith("Usage: nibbleflow serve --model-path MODEL_PATH [OPTIONS]")
    assert "--port <int> Listen on this port. 0 takes any free one. Default: 30000. --" in text
    assert "Default: their hash. --" in text
    assert "It can also be set with $NIBBLEFLOW_ADMIN_API_KEY. --" in text
    assert "Default: on. --" in text
    assert "never contact the hub. --" in text, "a plain switch has no default"


def test_the_list_of_commands_has_whole_summaries():
    text = " ".join(CliRunner().invoke(app, ["--help"]).output.split())
    for name, command in COMMANDS.items():
        summary = command.help.split("\n\n")[0]
        assert " ".join([name, *summary.split()]) in text
    assert text.endswith("nibbleflow release --help")
