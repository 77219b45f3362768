"""Turns declared options into Typer's parameters, and holds the few that only the command line has."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from inspect import Parameter, signature
from typing import Annotated, Any

import typer

from nibbleflow.options.base import REQUIRED, Option, Options, declared_options
from nibbleflow.options.commands import as_text
from nibbleflow.options.common import HubOptions
from nibbleflow.options.signatures import flatten

Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON document, for scripts.")]
Token = Annotated[
    str | None,
    typer.Option(
        help="Sign in to the hub with this token, as a private or gated repository requires.",
        show_default="$HF_TOKEN, or your saved login",
        rich_help_panel=HubOptions.help_panel,
    ),
]


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give the command a flag for each option of the sets that it takes."""
    has_settings_file = "config" in signature(command).parameters
    return flatten(command, partial(_to_parameter, has_settings_file), _to_value)


def as_flag_defaults(kind: type[Options], values: Mapping[str, Any]) -> dict[str, Any]:
    """Put a settings file's values into the form in which their flags take them."""
    options = declared_options(kind)
    defaults = dict(values)
    for name, value in values.items():
        if form := options[name].command_line:
            texts = [as_text(item) for item in (value if isinstance(value, list) else [value])]
            defaults[name] = texts[0] if form.type is str else texts
    return defaults


def use_token(token: str | None) -> None:
    """Pass the hub token through the environment, so that it is never a flow parameter or an argument."""
    if token:
        os.environ["HF_TOKEN"] = token


def _to_parameter(has_settings_file: bool, option: Option) -> Parameter:
    form = option.command_line or option
    if option.argument:
        details = typer.Argument(
            metavar=option.argument, help=option.help, show_default=option.default_text or False
        )
    else:
        details = typer.Option(
            *(option.flags if has_settings_file else _flags(option)),
            help=option.help,
            show_default=option.default_text or form.default is not REQUIRED,
            envvar=option.envvar,
            hidden=option.hidden,
            min=option.ge,
            max=option.le,
            rich_help_panel=option.help_panel,
        )
    default = Parameter.empty if form.default is REQUIRED else form.default
    return Parameter(
        option.name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[form.type, details]
    )


def _flags(option: Option) -> tuple[str, ...]:
    """Name a switch that is off by default, or Typer would add a --no- form, which only undoes a file."""
    if option.default is False and not option.flags:
        return ("--" + option.name.replace("_", "-"),)
    return option.flags


def _to_value(option: Option, value: Any) -> Any:
    return option.command_line.convert(value) if option.command_line else value
