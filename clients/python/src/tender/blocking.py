"""The client for code that does not await, such as a notebook's."""

import functools
import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, Self

from . import background
from .client import connect
from .connection import Connection
from .driver import Driver


def connect_blocking(
    connection: Connection | None = None, **options: Any
) -> "Blocking":
    """As `connect`, but the client's methods wait for their results."""
    return Blocking(background.run(connect(connection, **options)))


def _call(method: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    async def in_loop() -> Any:
        result = method(*args, **options)
        return await result if inspect.isawaitable(result) else result

    result = background.run(in_loop())
    if isinstance(result, Driver):
        return Blocking(result)
    return _items(result) if isinstance(result, AsyncIterator) else result


def _items(source: AsyncIterator[Any]) -> Iterator[Any]:
    end = object()
    while (item := _call(anext, source, end)) is not end:
        yield item


class Blocking:
    """A `Client` or a `Driver` with all its methods, less `await` and `async`.

    The real one lives on a background thread, so it stays connected between calls.
    """

    def __init__(self, target: Any) -> None:
        self._target = target

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self._target, name)
        if not inspect.ismethod(found):
            return found
        return functools.wraps(found)(lambda *args, **more: _call(found, *args, **more))

    def __dir__(self) -> list[str]:
        return [name for name in dir(self._target) if not name.startswith("_")]

    def __iter__(self) -> Iterator[Any]:
        return _items(aiter(self._target))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        _call(self._target.__aexit__, *failure)
