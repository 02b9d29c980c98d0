"""Sizes, times and indexes as people write them, read as the `tender` command does."""

import math
import operator
import re
from collections.abc import Iterable
from datetime import timedelta
from itertools import islice

from .errors import BadMessage

Time = str | float | timedelta
Indexes = str | int | Iterable[int]

MAX_INDEXES = 1_000_000
_NUMBER = r"(\d+(?:\.\d+)?)"
_SECONDS = {
    name: length
    for names, length in {
        "ms": 0.001,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86400,
        "w week weeks": 604800,
    }.items()
    for name in names.split()
}


def mib(size: str) -> int:
    """`64G`, `64GB` and `64GiB` all mean 65,536. A bare number could mean anything."""
    found = re.fullmatch(rf"{_NUMBER} *([kmgt])i?b?", str(size).strip().lower())
    if not found:
        raise BadMessage(f"{size!r:.80} is not a size such as '512M', '16G' or '1T'")
    return math.ceil(float(found[1]) * 1024.0 ** ("kmgt".index(found[2]) - 1))


def seconds(time: Time) -> float:
    """Text such as `90m`, `1h30m`, `1:30:00` or `2-12:00:00`. A number is seconds."""
    if isinstance(time, timedelta):
        return time.total_seconds()
    if not isinstance(time, str):
        return time
    text = time.strip().lower()
    clock = re.fullmatch(r"(\d+)-(\d+)(?::(\d+))?(?::(\d+))?", text)
    if clock := clock or re.fullmatch(r"()(?:(\d+):)?(\d+):(\d+)", text):
        days, hours, minutes, rest = (int(it or 0) for it in clock.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + rest
    part = rf"{_NUMBER} *({'|'.join(_SECONDS)})(?![a-z]) *"
    if not re.fullmatch(f"(?:{part})+", text):
        raise BadMessage(f"{time!r:.80} is not a time such as '90m', '2h' or '1:30:00'")
    return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(part, text))


def indexes(given: Indexes) -> str:
    """The same indexes as text, in runs, so that a long range stays short."""
    if isinstance(given, str):
        return given
    listed = islice(given, MAX_INDEXES + 1) if isinstance(given, Iterable) else [given]
    try:
        numbers = sorted(map(operator.index, listed))
    except TypeError as error:
        raise BadMessage(f"indexes are whole numbers: {error}") from error
    if not 1 <= len(numbers) <= MAX_INDEXES or numbers[0] < 0:
        rule = f"give 1 to {MAX_INDEXES} indexes, none of them below 0"
        raise BadMessage(f"{given!r:.80} will not do: {rule}")
    runs: list[tuple[int, int, int]] = []
    for number in dict.fromkeys(numbers):
        first, last, step = runs[-1] if runs else (0, 0, 0)
        if runs and step in (0, number - last):
            runs[-1] = first, number, number - last
        else:
            runs.append((number, number, 0))
    return ",".join(f"{a}-{b}:{step}" if step else f"{a}" for a, b, step in runs)
