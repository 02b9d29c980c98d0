"""Between messages and JSON."""

import base64
import dataclasses
import functools
import json
import os
import types
import typing
from typing import Any, TypeVar

from . import inherited, values
from .errors import BadMessage

T = TypeVar("T")


@functools.cache
def _fields(kind: Any) -> list[tuple[str, Any, object]]:
    """Each field's name, type and default."""
    hints = typing.get_type_hints(kind)
    return [
        (
            it.name,
            hints[it.name],
            it.default_factory() if callable(it.default_factory) else it.default,
        )
        for it in dataclasses.fields(kind)
    ]


def _member(name: str, value: Any) -> object:
    """By its name, so that every message takes the same forms."""
    if name in ("array", "indexes") and not isinstance(value, bool):
        return values.indexes(value)
    if name.endswith("_secs"):
        return values.seconds(value)
    return inherited.without_credentials(value) if name == "env" else value


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    kind: Any = type(value)
    if not hasattr(kind, "__dataclass_fields__"):
        raise TypeError(f"a {kind.__name__} cannot go in a message")
    # Defaults are left out, since an older server refuses a field that it does not know.
    return {
        name.removesuffix("_"): None if it is None else _member(name, it)
        for name, _, default in _fields(kind)
        # An array of numbers compares item by item.
        if (it := getattr(value, name)) is not default
        and (default is None or it != default)
    }


def encode(message: object) -> bytes:
    try:
        text = json.dumps(
            message, default=_plain, allow_nan=False, separators=(",", ":")
        )
    except (TypeError, ValueError) as error:
        raise BadMessage(f"a message cannot be written: {error}") from error
    return text.encode()


def _read(hint: Any, value: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is types.UnionType:
        return value if type(value) in arguments else _read(arguments[0], value)
    if origin is list and isinstance(value, list):
        return [_read(arguments[0], item) for item in value]
    if origin is dict and isinstance(value, dict):
        return {key: _read(arguments[1], item) for key, item in value.items()}
    if hint is bytes:
        return base64.b64decode(value)
    if type(value) is hint or (hint is float and type(value) is int):
        return value
    if (
        isinstance(hint, type)
        and dataclasses.is_dataclass(hint)
        and type(value) is dict
    ):
        members = ((name, it, name.removesuffix("_")) for name, it, _ in _fields(hint))
        return hint(
            **{name: _read(it, value[key]) for name, it, key in members if key in value}
        )
    raise TypeError(f"expected {hint}, and got a {type(value).__name__}")


def parse(data: bytes) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except ValueError as error:
        raise BadMessage(f"a message is not JSON: {error}") from error
    if not isinstance(value, dict):
        raise BadMessage("a message is not a JSON object")
    return value


def decode(kind: type[T], value: object) -> T:
    """Fields that `kind` does not have are ignored."""
    try:
        return typing.cast(T, _read(kind, value))
    except (TypeError, ValueError) as error:
        raise BadMessage(f"a {kind.__name__} cannot be read: {error}") from error
