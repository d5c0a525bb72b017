"""Converts parsed JSON or TOML into dataclasses, checking every type and range, and dataclasses back into JSON.

Messages, manifests and task files all go through it, so they share one kind of error message. It is built on the
cattrs library, which calls a *hook*, a function of `(value, type)`, to convert each type.
"""

import difflib
import json
import math
import re
import reprlib
from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields, is_dataclass
from functools import partial
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import cattrs
from cattrs.errors import ForbiddenExtraKeysError
from cattrs.gen import make_dict_unstructure_fn

from fedwatt_wire.errors import FedwattError

T = TypeVar("T")
_Hook = Callable[[Any, Any], Any]
MAX_TEXT_CHARS = 300


class SchemaError(FedwattError):
    """A document does not have the expected keys, types or ranges."""


class ConflictError(SchemaError):
    """Each value is valid by itself, but they do not go together."""


@dataclass(frozen=True)
class Rule:
    """A condition on a field, written as `Annotated[int, Rule(...)]`. `meaning` completes the error "must be ..."."""

    meaning: str
    holds: Callable[[Any], object]


def between(low: float, high: float) -> Rule:
    """Return the rule that a number is from `low` to `high`, both included."""
    return Rule(f"from {low:,} to {high:,}", lambda value: low <= value <= high)


def matching(pattern: str, meaning: str) -> Rule:
    """Return the rule that a whole string matches a regular expression."""
    return Rule(meaning, re.compile(pattern).fullmatch)


# Types for dataclass fields, each with its range. Counts stop at 2**53 so that every JSON library reads them exactly.
Count = Annotated[int, between(0, 2**53)]
PositiveCount = Annotated[int, between(1, 2**53)]
Amount = Annotated[float, between(0, 10**9)]
PositiveAmount = Annotated[float, Rule("above 0 and at most 1e9", lambda value: 0 < value <= 1e9)]
Sha256 = Annotated[str, matching("[0-9a-f]{64}", "64 lower-case hex digits")]
Text = Annotated[
    str,
    Rule(
        f"at most {MAX_TEXT_CHARS} printable characters",
        lambda text: len(text) <= MAX_TEXT_CHARS and text.isprintable(),
    ),
]


_ONE_OR_MORE = object()  # the marker by which the converter recognises `OneOrMore`
# A list, for which a single value may be written without brackets.
OneOrMore = Annotated[tuple[T, ...], _ONE_OR_MORE]


def as_text(text: str) -> str:
    """Make any string a valid `Text`, by dropping unprintable characters and cutting it short."""
    return "".join(filter(str.isprintable, text))[:MAX_TEXT_CHARS]


def _must_be(meaning: str, value: object) -> SchemaError:
    return SchemaError(f"must be {meaning}, not {reprlib.repr(value)}")


def _exactly(value: Any, kind: type) -> Any:
    """Accept a string or a boolean only if it already has that type."""
    if type(value) is kind:
        return value
    raise _must_be("true or false" if kind is bool else "text in quotes", value)


def _whole_number(value: Any, _: type) -> int:
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value)
    raise _must_be("a whole number", value)


def _number(value: Any, _: type) -> float:
    if type(value) in (int, float) and math.isfinite(value):
        return float(value)
    raise _must_be("a finite number without quotes" if isinstance(value, str) else "a finite number", value)


# Each of the next functions makes the hook for one type. It looks that type up once, as hooks run for every message.


def _choice_hook(kind: Any) -> _Hook:
    """Accept one of a `Literal`'s values, in upper or lower case."""
    choices = get_args(kind)

    def hook(value: Any, _: Any) -> Any:
        if (choice := value.lower() if isinstance(value, str) else value) in choices:
            return choice
        raise _must_be(" or ".join(map(repr, choices)), value)

    return hook


def _rule_hook(kind: Any, converter: cattrs.Converter) -> _Hook:
    """Accept a value for `Annotated[base, rule]` if the rule holds."""
    base, rule = get_args(kind)
    convert = converter.get_structure_hook(base)

    def hook(raw: Any, _: Any) -> Any:
        if rule.holds(value := convert(raw, base)):
            return value
        raise _must_be(rule.meaning, raw)

    return hook


def _has_origin(origin: object) -> Callable[[object], bool]:
    """Return a test for whether a type is written as `origin[...]`, such as `Literal[...]`."""
    return lambda kind: get_origin(kind) is origin


def _filling_absent_fields(kind: Any, converter: cattrs.Converter) -> _Hook:
    """Return a hook for the dataclass `kind` that lets a sender leave out some fields which have no default.

    Such a field becomes None if its type allows None, and "" if it is a `Text`.
    """
    required = [field for field in fields(kind) if field.default is MISSING and field.default_factory is MISSING]
    absent: dict[str, str | None] = {field.name: None for field in required if type(None) in get_args(field.type)}
    absent |= {field.name: "" for field in required if field.type is Text}
    # This is cattrs's usual hook for a dataclass. It gets the sender's keys laid over the fillers in `absent`.
    hook = converter.gen_structure_attrs_fromdict(kind)
    return lambda raw, _: hook(absent | raw, kind)


def _converter(*, forbid_extra_keys: bool) -> cattrs.Converter:
    """Return a converter that checks types and `Rule`s. By itself, cattrs would coerce: int(2.7), bool("false")."""
    converter = cattrs.Converter(forbid_extra_keys=forbid_extra_keys)

    def one_or_more(raw: Any, kind: Any) -> Any:
        return converter.structure(raw if isinstance(raw, list | tuple) else [raw], get_args(kind)[0])

    converter.register_structure_hook(int, _whole_number)
    converter.register_structure_hook(float, _number)
    converter.register_structure_hook(str, _exactly)
    converter.register_structure_hook(bool, _exactly)
    converter.register_structure_hook_factory(_has_origin(Literal), _choice_hook)
    converter.register_structure_hook_factory(_has_origin(Annotated), _rule_hook)
    converter.register_structure_hook_func(lambda kind: _ONE_OR_MORE in get_args(kind), one_or_more)
    return converter


# The lenient converter ignores unknown keys, which a newer release may send. The strict one reports them, for files
# that a user writes.
_LENIENT = _converter(forbid_extra_keys=False)
_LENIENT.register_structure_hook_factory(is_dataclass, _filling_absent_fields)
_STRICT = _converter(forbid_extra_keys=True)


def omit_if_default(kind: type, *names: str) -> None:
    """Make `to_json` leave out these fields of a dataclass while they have their default values."""
    overrides: dict[str, Any] = dict.fromkeys(names, cattrs.override(omit_if_default=True))
    _LENIENT.register_unstructure_hook(kind, make_dict_unstructure_fn(kind, _LENIENT, **overrides))


def choose_by_key(key: str, with_key: type, without_key: type) -> None:
    """Make `from_json` read `with_key | without_key` as the first dataclass if `key` is there and not null."""
    _LENIENT.register_structure_hook(
        with_key | without_key,
        lambda raw, _: _LENIENT.structure(raw, without_key if raw.get(key) is None else with_key),
    )


def _advice_for_unknown_key(key: str, here: Any, root: Any) -> str:
    """Say in which TOML table an unknown key belongs, or else which known key it resembles.

    `here` is the dataclass of the table in which the key was found, and `root` is that of the whole document.
    """
    known = [field.name for field in fields(here)]
    if begun := [name for name in known if name.startswith(key.lower())]:  # such as "eps" for "epsilon"
        return f"did you mean {begun[0]!r}? (the keys here are {', '.join(known)})"
    # An optional table's type is `Table | None`.
    kinds = ((field.name, kind) for field in fields(root) for kind in (field.type, *get_args(field.type)[:1]))
    tables = {f"under [{name}]": kind for name, kind in kinds if is_dataclass(kind)}
    places = ({"at the top, before any table": root} | tables).items()
    if fitting := [place for place, kind in places if key in {field.name for field in fields(kind)}]:
        return f"it belongs {' or '.join(fitting)}"
    nearest = difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.5)
    guess = f"did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}(the keys here are {', '.join(known)})"


def _explain(root: Any, error: BaseException, _: object) -> str:
    """Put one of cattrs's errors into words for a user. `root` is the dataclass of the whole document."""
    if isinstance(error, ForbiddenExtraKeysError):
        key = min(error.extra_fields)
        return f"unknown key {reprlib.repr(key)}; {_advice_for_unknown_key(key, error.cl, root)}"
    if isinstance(error, KeyError):
        return "is missing"
    return str(error) if isinstance(error, SchemaError) else "has the wrong form"


def _only_conflicts(error: BaseException) -> bool:
    """Return whether every error in a nested group of errors is a `ConflictError`."""
    if isinstance(error, cattrs.BaseValidationError):
        return all(map(_only_conflicts, error.exceptions))
    return isinstance(error, ConflictError)


def structure(data: object, kind: type[T], *, closed: bool = False) -> T:
    """Build the dataclass `kind` from `data`, or raise `SchemaError`. Unknown keys are an error only if `closed`."""
    try:
        return (_STRICT if closed else _LENIENT).structure(data, kind)
    except (cattrs.BaseValidationError, SchemaError, TypeError, AttributeError) as error:
        problems = cattrs.transform_error(error, format_exception=partial(_explain, kind))
        # Report only one problem, and prefer an unknown key: a misspelt key also shows up as a missing one. cattrs
        # writes each problem as "CAUSE @ $.PATH".
        cause, _, path = min(problems, key=lambda text: "unknown key" not in text).rpartition(" @ $")
        raise (ConflictError if _only_conflicts(error) else SchemaError)(
            f"{path.lstrip('.')}: {cause}" if path else cause
        ) from None


def parse_json(payload: bytes | str) -> Any:
    try:
        return json.loads(payload)
    except (ValueError, RecursionError) as error:
        raise SchemaError(f"not JSON ({error})") from None


def from_json(payload: bytes | str, kind: type[T]) -> T:
    return structure(parse_json(payload), kind)


def to_json(value: object, *, indent: int | None = None) -> str:
    return json.dumps(_LENIENT.unstructure(value), indent=indent, allow_nan=False)
