"""Gives a function that takes sets of options a flat signature, for Typer or Prefect to read."""

from collections.abc import Callable
from functools import update_wrapper
from inspect import Parameter, Signature, signature
from typing import Any, TypeVar

from nibbleflow.options.base import Option, Options, declared_options

R = TypeVar("R")


def option_sets(function: Callable[..., Any]) -> dict[str, type[Options]]:
    """Find the function's parameters that are annotated with a set of options."""
    annotations = {name: parameter.annotation for name, parameter in signature(function).parameters.items()}
    return {
        name: kind
        for name, kind in annotations.items()
        if isinstance(kind, type) and issubclass(kind, Options)
    }


def flatten(
    function: Callable[..., R],
    to_parameter: Callable[[Option], Parameter],
    to_value: Callable[[Option, Any], Any] = lambda _, value: value,
) -> Callable[..., R]:
    """Wrap the function so that each option of its sets is a parameter of its own."""
    sets = option_sets(function)
    parameters = []
    for name, parameter in signature(function).parameters.items():
        if name in sets:
            parameters += [to_parameter(option) for option in declared_options(sets[name]).values()]
        else:
            parameters.append(parameter.replace(kind=Parameter.KEYWORD_ONLY))
    flat = Signature(sorted(parameters, key=lambda parameter: parameter.kind))

    def wrapper(*args: Any, **kwargs: Any) -> R:
        bound = flat.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = bound.arguments
        built = {}
        for name, kind in sets.items():
            options = declared_options(kind).values()
            built[name] = kind.from_values(
                {option.name: to_value(option, arguments.pop(option.name)) for option in options}
            )
        return function(**arguments, **built)

    update_wrapper(wrapper, function)
    del wrapper.__wrapped__  # type: ignore[attr-defined]  # readers would follow it to the nested signature
    wrapper.__signature__ = flat  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
