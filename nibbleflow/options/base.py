"""Options as dataclass fields that hold a type, a default, a help text and limits."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from difflib import get_close_matches
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar, get_args, get_origin

from nibbleflow.errors import UsageError

REQUIRED: Any = MISSING
LIMITS = {
    "ge": (operator.ge, "at least"),
    "gt": (operator.gt, "above"),
    "le": (operator.le, "at most"),
    "lt": (operator.lt, "below"),
}

AnyOptions = TypeVar("AnyOptions", bound="Options")


class CommandLineForm(NamedTuple):
    """An option that is typed differently from how it is held, such as a JSON object given as text."""

    type: Any
    default: Any
    convert: Callable[[Any], Any]


@dataclass(frozen=True)
class Option:
    """Everything that is known about one option. `declared_options` fills in the last three fields."""

    default: Any
    help: str
    default_text: str | None = None  # says what a default of None stands for
    flags: tuple[str, ...] = ()  # if not just the name, with dashes
    argument: str | None = None  # the placeholder, if the command line takes it by position
    envvar: str | None = None
    hidden: bool = False
    command_line: CommandLineForm | None = None
    ge: float | None = None
    gt: float | None = None
    le: float | None = None
    lt: float | None = None
    name: str = ""
    type: Any = None
    help_panel: str | None = None

    def check(self, value: Any) -> None:
        """Raise UsageError if the value is not one of the choices, or lies outside the limits."""
        if value is None:
            return
        choices = _choices(self.type)
        if choices and value not in choices:
            raise UsageError(f"{self.name} must be one of {', '.join(choices)}, not {value!r}.")
        if isinstance(value, float) and not math.isfinite(value):
            raise UsageError(f"{self.name} must be a finite number, not {value}.")
        for kind, (holds, wording) in LIMITS.items():
            limit = getattr(self, kind)
            if limit is not None and not holds(value, limit):
                raise UsageError(f"{self.name} must be {wording} {limit}, not {value}.")


def option(default: Any, help: str, *, secret: bool = False, **details: Any) -> Any:
    """Declare a dataclass field as an option. `details` are further fields of `Option`."""
    return field(default=default, repr=not secret, metadata={"option": Option(default, help, **details)})


def overrides(base: type["Options"], *names: str, default_text: str) -> Any:
    """Declare a dictionary field that offers some of `base`'s options, and holds those that were given."""
    originals = [declared_options(base)[name] for name in names]
    optional = [
        replace(original, type=original.type | None, default=None, default_text=default_text)
        for original in originals
    ]
    return field(default_factory=dict, metadata={"overrides": optional})


@dataclass(frozen=True, kw_only=True)
class Options:
    """A flat set of options, which is checked when it is made. Sets combine by inheritance."""

    help_panel: ClassVar[str | None] = None  # the heading in --help of the options that a class adds
    __pydantic_config__: ClassVar[dict[str, str]] = {"extra": "forbid"}  # where a stored record holds a set

    def __post_init__(self) -> None:
        declared = declared_options(type(self))
        for entry in fields(self):
            if entry.name in declared:
                declared[entry.name].check(getattr(self, entry.name))

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Build the set from flat names and values. A name that it does not know is refused."""
        _require_known(values, declared_options(cls))
        remaining = dict(values)
        for entry in fields(cls):
            if "overrides" in entry.metadata:
                given = {each.name: remaining.pop(each.name, None) for each in entry.metadata["overrides"]}
                remaining[entry.name] = {name: value for name, value in given.items() if value is not None}
        return cls(**remaining)

    @classmethod
    def checked_values(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Refuse unknown names and wrong types among values that a user wrote into a file."""
        from pydantic import TypeAdapter, ValidationError

        known = declared_options(cls)
        _require_known(values, known)
        checked = {}
        for name, value in values.items():
            try:
                checked[name] = TypeAdapter(known[name].type).validate_python(value, strict=True)
            except ValidationError as error:
                raise UsageError(f"{name} cannot be {value!r}. {error.errors()[0]['msg']}.") from None
            known[name].check(checked[name])
        return checked

    def to_values(self) -> dict[str, Any]:
        """Return the flat names and values that `from_values` takes."""
        values = asdict(self)
        for entry in fields(self):
            if "overrides" in entry.metadata:
                values.update(values.pop(entry.name))
        return values

    def only(self, base: type[AnyOptions]) -> AnyOptions:
        """Return the part of this set that it inherits from `base`."""
        return base(**{entry.name: getattr(self, entry.name) for entry in fields(base)})


def declared_options(kind: type[Options]) -> dict[str, Option]:
    """List a set's options by name. A field that was declared without `option` is internal, and left out."""
    found = {}
    for entry in fields(kind):
        if "option" in entry.metadata:
            owner = next(
                base for base in reversed(kind.__mro__) if entry.name in vars(base).get("__annotations__", ())
            )
            panel = vars(owner).get("help_panel")
            found[entry.name] = replace(
                entry.metadata["option"], name=entry.name, type=entry.type, help_panel=panel
            )
        for override in entry.metadata.get("overrides", ()):
            found[override.name] = override
    return found


def _require_known(names: Iterable[str], known: Mapping[str, Option]) -> None:
    for name in names:
        if name not in known:
            similar = get_close_matches(name, known, n=1)
            hint = f" Did you mean {similar[0]}?" if similar else ""
            raise UsageError(f"There is no option {name!r}.{hint}")


def _choices(annotation: Any) -> tuple[str, ...]:
    for member in (annotation, *get_args(annotation)):
        if get_origin(member) is Literal:
            return get_args(member)
    return ()
