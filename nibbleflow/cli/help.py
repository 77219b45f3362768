"""Lays out --help as plain text, with each option's flags on a line of their own above its sentences.

Typer's own layouts cut long flags and summaries short in a narrow terminal, and show a type for switches.
"""

import textwrap
from typing import Any

from typer.core import TyperCommand, TyperGroup

from nibbleflow.cli.examples import EXAMPLES

TEXT_INDENT = 4  # of an option's sentences, from its flags


class PlainCommand(TyperCommand):
    """A command whose help lists its options under their headings, and ends with examples."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Show the arguments and the flags that must be given."""
        arguments = [_label(ctx, entry) for entry in self.params if _is_argument(entry)]
        flags = [entry for entry in self.params if entry.required and not _is_argument(entry)]
        return [*arguments, *(f"{flag.opts[0]} {str(flag.name).upper()}" for flag in flags), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Write the arguments, then the general options, and then those with a heading of their own."""
        sections: dict[str, list[Any]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if parameter.get_help_record(ctx):  # a hidden one has none
                sections.setdefault(_heading(parameter), []).append(parameter)
        for heading, parameters in sections.items():
            if not parameters:
                continue
            with formatter.section(heading):
                for parameter in sorted(parameters, key=lambda entry: not entry.required):
                    _write_wrapped(formatter, _label(ctx, parameter))
                    _write_wrapped(formatter, _describe(parameter), TEXT_INDENT)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        """Write the command's examples."""
        _write_examples(formatter, str(self.name))


class PlainGroup(TyperGroup):
    """The list of commands, each with the whole first paragraph of its help."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """Write each command's name and summary."""
        rows = [(name, str(command.help).partition("\n\n")[0]) for name, command in self.commands.items()]
        with formatter.section("Commands"):
            formatter.write_dl(rows)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        """Write the examples with which a newcomer starts."""
        _write_examples(formatter, "nibbleflow")


def _is_argument(parameter: Any) -> bool:
    return bool(parameter.param_type_name == "argument")


def _heading(parameter: Any) -> str:
    return "Arguments" if _is_argument(parameter) else parameter.rich_help_panel or "Options"


def _label(ctx: Any, parameter: Any) -> str:
    """Return an argument's placeholder, or an option's flags with the kind of value that they take."""
    if _is_argument(parameter):
        name = parameter.name.upper()
        return parameter.metavar or (name if parameter.required else f"[{name}]")
    flags, _ = parameter.get_help_record(ctx)
    # The sentences say what can be repeated, and a value beyond its range gets an error that states it.
    return str(flags).replace("<list[str]>", "<str>").replace(" range>", ">")


def _describe(parameter: Any) -> str:
    sentences = [parameter.help]
    if parameter.envvar:
        sentences.append(f"It can also be set with ${parameter.envvar}.")
    if parameter.required and not _is_argument(parameter):
        sentences.append("It is required.")
    if default := _default(parameter):
        sentences.append(f"Default: {default}.")
    return " ".join(filter(None, sentences))


def _default(parameter: Any) -> str | None:
    if isinstance(parameter.show_default, str):
        return parameter.show_default
    value = parameter.default
    if value is None or not parameter.show_default:
        return None
    if isinstance(value, bool):
        if not parameter.secondary_opts:  # a plain switch is off unless it is given
            return None
        return "on" if value else "off"
    return f"{value:g}" if isinstance(value, float) else str(value)


def _write_wrapped(formatter: Any, text: str, extra_indent: int = 0) -> None:
    """Wrap only at spaces, so that no flag or path is split."""
    indent = " " * (formatter.current_indent + extra_indent)
    width = formatter.width - len(indent)
    for line in textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False):
        formatter.write(f"{indent}{line}\n")


def _write_examples(formatter: Any, name: str) -> None:
    """Write the examples unwrapped, so that they can be pasted into a shell."""
    with formatter.section("Examples"):
        formatter.write(textwrap.indent(textwrap.dedent(EXAMPLES[name]).strip(), "  "))
