"""Parsers for the values of flags. Each raises `ValueError` saying what it expected."""

import math
import os
import re
from collections.abc import Callable

_NUMBER = r"(?:\d+\.?\d*|\.\d+)"
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
TRUTH = dict.fromkeys(("true", "t", "yes", "1"), True) | dict.fromkeys(("false", "f", "no", "0"), False)


def integer(least: int, most: int = 2**53) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[+-]?[0-9]+(_[0-9]+)*", text.strip()) or int(text) < least:
            raise ValueError(f"expected a whole number, {least} or more")
        if int(text) > most:
            raise ValueError(f"the limit is {most:,}")
        return int(text)

    return parse


def _number(expected: str, allowed: Callable[[float], bool]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text[:-1]) / 100 if text.endswith("%") else float(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and allowed(value)):
            raise ValueError(f"expected {expected}")
        return value

    return parse


positive = _number("a number above 0", lambda x: x > 0)
non_negative = _number("a number, 0 or more", lambda x: x >= 0)
below_one = _number("a number from 0 up to, but not including, 1", lambda x: 0 <= x < 1)
share = _number("a share between 0 and 1, such as 0.1 or 10%", lambda x: 0 < x < 1)
accuracy = _number("an accuracy above 0 and at most 1, such as 0.6 or 60%", lambda x: 0 < x <= 1)


def one_of(*names: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        name = text.strip().lower().replace("-", "_")
        if name not in names:
            raise ValueError(f"expected one of {', '.join(names)}")
        return name

    return parse


def column(text: str) -> str:
    if not text.strip():
        raise ValueError("expected a column's title, or its number from 1")
    return text.strip()


def bits(text: str) -> int:
    return int(one_of("1", "2", "4", "8", "16", "32")(text))


def switch(text: str) -> bool:
    return TRUTH[one_of(*TRUTH)(text)]


def path(text: str) -> str:
    if not text.strip():
        raise ValueError("expected a path; is a shell variable unset?")
    if any(character < " " for character in text):
        raise ValueError("expected a path without control characters (in TOML, put \\ inside single quotes)")
    return os.path.expanduser(text)


def duration(text: str) -> float:
    """Read `90`, `90s`, `15m`, `2h`, `1d` or `1:30:00` as seconds."""
    seconds = 0.0
    if clock := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", text.strip()):
        seconds = 3600.0 * int(clock[1]) + 60 * int(clock[2]) + int(clock[3])
    elif plain := re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([smhd]?)", text.strip().lower()):
        seconds = float(plain[1]) * _SECONDS[plain[2]]
    if seconds <= 0:
        raise ValueError("expected a time above 0, such as 90, 15m, 2h or 1:30:00")
    return seconds


def interval(text: str) -> int | str:
    """Parse a number of steps as an int, or a time as a string of seconds, such as `600.000000s`."""
    try:
        if text.strip().lower().endswith(tuple("smhd")) or ":" in text:
            return f"{duration(text):f}s"
        return integer(1)(text)
    except ValueError:
        raise ValueError("expected a number of steps, 1 or more, or a time such as 90s, 10m or 2h") from None


def step_range(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+)[:,-](\d+)", text.strip())
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise ValueError("expected FIRST:LAST, such as 10:20")
    return int(found[1]), int(found[2])


def decay(schedule: str) -> Callable[[float, int], float]:
    """Turn a `--lr-schedule` into a function of (epochs done, total epochs) that gives the rate's factor."""
    if schedule == "constant":
        return lambda done, total: 1.0
    if schedule == "cosine":
        return lambda done, total: 0.5 * (1 + math.cos(math.pi * done / total))
    if re.fullmatch(rf"steps:{_NUMBER}%?(,{_NUMBER}%?)*", schedule):
        drops = schedule.removeprefix("steps:").split(",")
        return lambda done, total: 0.1 ** sum(done >= _epoch_of(drop, total) for drop in drops)
    found = re.fullmatch(rf"exponential:({_NUMBER})/({_NUMBER})", schedule)
    if found and 0 < float(found[1]) <= 1 and float(found[2]) > 0:
        factor, every = float(found[1]), float(found[2])
        return lambda done, total: factor ** (done // every)
    raise ValueError("expected constant, cosine, steps:30,60,80, steps:50%,75% or exponential:0.94/2")


def _epoch_of(drop: str, total: int) -> float:
    return float(drop[:-1]) * total / 100 if drop.endswith("%") else float(drop)


def schedule(text: str) -> str:
    rule = "".join(text.lower().split())
    decay(rule)
    return rule
