"""Declares a flow whose body takes one set of options.

Each option is a flat parameter, since Prefect replaces a nested one whole and ignores misspelt keys in it.
"""

from collections.abc import Callable
from inspect import Parameter, cleandoc
from typing import Any, TypeVar

import prefect

from nibbleflow.flows.server import reporting_to_server
from nibbleflow.options.base import REQUIRED, Option, declared_options
from nibbleflow.options.signatures import flatten, option_sets
from nibbleflow.tasks.step import tracking_results

R = TypeVar("R")


class _Flow(prefect.Flow[..., R]):
    """A flow that, called without a server, uses a temporary one that cannot outlive the process."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with reporting_to_server():
            return super().__call__(*args, **kwargs)


def flow(name: str, run_name: str | None = None) -> Callable[[Callable[[Any], R]], prefect.Flow[..., R]]:
    """Declare a flow. `run_name` is a format string over its parameters."""

    def decorate(body: Callable[[Any], R]) -> prefect.Flow[..., R]:
        (kind,) = option_sets(body).values()
        function = flatten(tracking_results()(body), _to_parameter)
        # Prefect's forms take each parameter's help from here.
        arguments = [f"    {option.name}: {_describe(option)}" for option in declared_options(kind).values()]
        function.__doc__ = "\n".join([cleandoc(body.__doc__ or ""), "", "Args:", *arguments])
        return _Flow(function, name=name, flow_run_name=run_name, persist_result=False)

    return decorate


def _to_parameter(option: Option) -> Parameter:
    is_required = option.default is REQUIRED
    kind = Parameter.POSITIONAL_OR_KEYWORD if is_required or option.argument else Parameter.KEYWORD_ONLY
    default = Parameter.empty if is_required else option.default
    return Parameter(option.name, kind, default=default, annotation=option.type)


def _describe(option: Option) -> str:
    if option.default is None and option.default_text:
        return f"{option.help} Default: {option.default_text}."
    return option.help
