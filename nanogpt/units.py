"""Durations, counts and sizes as people write them."""

import re

_GROUPED = r"[1-9][0-9]{0,2}(?:,[0-9]{3})+"  # 1,000
_NUMBER = rf"({_GROUPED}|[0-9]+(?:\.[0-9]+)?)"
_DURATION = re.compile(
    rf"(?:{_NUMBER} ?(?:h|hrs?|hours?))? ?(?:{_NUMBER} ?(?:m|mins?|minutes?))? ?(?:{_NUMBER} ?(?:s|secs?|seconds?)?)?"
)


def ungrouped(text: str) -> str:
    """A whole number such as "1,000" without its commas. Any other text stays as it is."""
    return text.replace(",", "") if re.fullmatch(_GROUPED, text.strip()) else text


def parse_duration(text: str) -> float:
    """Seconds in "90s", "5 min", "2 hours" or "1h30m". A bare number counts seconds."""
    match = _DURATION.fullmatch(" ".join(text.lower().split()))
    if not match or not any(match.groups()):
        raise ValueError(f"{text!r} is not a duration; write it like 90s, 5m or 2h")
    return sum(float(ungrouped(part)) * unit for part, unit in zip(match.groups("0"), (3600, 60, 1), strict=True))


def duration(seconds: float) -> str:
    minutes, rest = divmod(max(0, round(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours:,} h {minutes} min" if minutes else f"{hours:,} h"
    if minutes:
        return f"{minutes} min {rest} s" if rest else f"{minutes} min"
    return f"{rest} s"


def count(number: float) -> str:
    return _scaled(number, ("", "K", "M", "B", "T"))


def size(number_of_bytes: float) -> str:
    return _scaled(number_of_bytes, (" bytes", " kB", " MB", " GB", " TB"))


def _scaled(number: float, units: tuple[str, ...]) -> str:
    for unit in units[:-1]:
        if number < 999.5:
            return f"{number:.3g}{unit}"
        number /= 1000
    return f"{number:,.1f}{units[-1]}"
