"""The command line, the flows and the declared options say the same."""

from dataclasses import replace
from importlib import import_module

import pytest
from typer.main import get_command

from nibbleflow.cli.main import app
from nibbleflow.errors import UsageError
from nibbleflow.evaluate.options import GateOptions
from nibbleflow.lifecycle.options import NightlyOptions, PromoteOptions, ReleaseOptions
from nibbleflow.lifecycle.rollout_options import RolloutOptions
from nibbleflow.options.base import REQUIRED, declared_options

OPTIONS = {
    "release": ReleaseOptions,
    "nightly": NightlyOptions,
    "rollout": RolloutOptions,
    "promote": PromoteOptions,
}
COMMANDS = get_command(app).commands
ONLY_ON_THE_COMMAND_LINE = {"token", "as_json", "config", "dry_run", "report", "summary"}


def flow_named(name):
    return getattr(import_module(f"nibbleflow.flows.{name}"), name)


@pytest.mark.parametrize("name", OPTIONS)
def test_a_command_and_its_flow_offer_the_declared_options(name):
    declared = declared_options(OPTIONS[name])
    flags = {parameter.name: parameter for parameter in COMMANDS[name].params}
    schema = flow_named(name).parameters
    assert flags.keys() - ONLY_ON_THE_COMMAND_LINE == schema.properties.keys() == declared.keys()
    for option in declared.values():
        flag = flags[option.name]
        parameter = schema.properties[option.name]
        assert flag.help == option.help
        assert parameter["description"].startswith(option.help)
        assert flag.required == (option.name in schema.required) == (option.default is REQUIRED)
        if option.default is not REQUIRED:
            convert = option.command_line.convert if option.command_line else lambda value: value
            assert convert(flag.default) == parameter["default"] == option.default
        assert "$ref" not in str(parameter), "a flow's parameters are flat"


def test_flags_reach_the_flow_under_their_names(monkeypatch):
    class ReachedError(Exception):
        pass

    def flow(**parameters):
        raise ReachedError(parameters)

    monkeypatch.setattr("nibbleflow.cli.releasing.start_prefect", lambda: None)
    monkeypatch.setattr("nibbleflow.cli.main.log_to_stderr", lambda: None)
    monkeypatch.setattr(import_module("nibbleflow.flows.release"), "release", flow)
    flags = "--name m --recipe max --recipe gptq --tp 2 --max-kl 0.5 --no-thinking --exclude a --exclude b"
    with pytest.raises(ReachedError) as reached:
        app(["release", "owner/model", *flags.split()], standalone_mode=False)
    defaults = ReleaseOptions(model="owner/model", name="m")
    expected = replace(defaults, recipe="max,gptq", tp_size=2, max_kl=0.5, thinking=False, exclude=["a", "b"])
    assert reached.value.args == (expected.to_values(),)


@pytest.mark.parametrize("name", ["max_kl", "num_shots", "tp_size"])
def test_every_command_explains_and_limits_an_option_alike(name):
    flags = [flag for command in COMMANDS.values() for flag in command.params if flag.name == name]
    assert len(flags) >= 4
    assert len({(flag.help, tuple(flag.opts), flag.min, flag.max) for flag in flags}) == 1


def test_an_override_is_held_only_if_it_is_given():
    options = NightlyOptions.from_values({"name": "m", "margin": 0.0, "max_kl": None})
    assert options.overrides == {"margin": 0.0}
    assert NightlyOptions.from_values(options.to_values()) == options


def test_an_unknown_name_is_refused():
    with pytest.raises(UsageError, match=r"no option 'max_lk'. Did you mean max_kl\?"):
        ReleaseOptions.from_values({"model": "owner/model", "name": "m", "max_lk": 1})


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"confidence": 1}, "confidence must be below 1"),
        ({"margin": -1}, "margin must be at least 0"),
        ({"max_kl": float("nan")}, "max_kl must be a finite number"),
    ],
)
def test_a_value_beyond_its_limits_is_refused(values, cause):
    with pytest.raises(UsageError, match=cause):
        GateOptions(**values)


def test_a_value_that_is_no_choice_is_refused():
    with pytest.raises(UsageError, match="device must be one of auto, cpu, cuda, not 'tpu'"):
        ReleaseOptions(model="owner/model", name="m", device="tpu")
