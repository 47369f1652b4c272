"""The CF conventions' units of time, such as "days since 2020-01-01", in each of their calendars."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

_STEPS = {
    "weeks week": Fraction(7 * 86400),
    "days day d": Fraction(86400),
    "hours hour hrs hr h": Fraction(3600),
    "minutes minute mins min": Fraction(60),
    "seconds second secs sec s": Fraction(1),
    "milliseconds millisecond msecs msec ms": Fraction(1, 10**3),
    "microseconds microsecond us": Fraction(1, 10**6),
    "nanoseconds nanosecond ns": Fraction(1, 10**9),
}
_SECONDS = {name: seconds for names, seconds in _STEPS.items() for name in names.split()}
_DATE = re.compile(
    r"(?P<year>\d{1,4})(?:-(?P<month>\d\d?)(?:-(?P<day>\d\d?))?)?"
    r"(?:(?:t|\s+)(?P<hour>\d\d?)(?::(?P<minute>\d\d?)(?::(?P<second>\d\d?(?:\.\d+)?))?)?)?"
    r"\s*(?:z|utc|gmt|(?P<sign>[+-])(?P<zone_hours>\d\d?)(?::?(?P<zone_minutes>\d\d))?)?"
)
_SYNONYMS = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
_MONTHS = (31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)


@dataclass(frozen=True)
class TimeUnit:
    """A value ``v`` in this unit stands for ``origin + v * step`` seconds. A duration has no origin.

    >>> hours, days = (parse({"units": f"{u} since 2020-01-0{d}"}) for u, d in [("hours", 1), ("days", 2)])
    >>> days.in_terms_of(hours)
    (Fraction(24, 1), Fraction(24, 1))
    """

    step: Fraction
    origin: Fraction | None

    def in_terms_of(self, other: "TimeUnit") -> tuple[Fraction, Fraction]:
        """Return the factor, and then the shift, that take a value from this unit to ``other``."""
        return self.step / other.step, ((self.origin or 0) - (other.origin or 0)) / other.step


def counts_from_a_date(attributes: Mapping[str, Any]) -> bool:
    return "since" in str(attributes.get("units", "")).lower().split()


def calendar_of(attributes: Mapping[str, Any]) -> str:
    name = str(attributes.get("calendar", "standard")).strip().lower()
    return _SYNONYMS.get(name, name)


def are_comparable(first: str, second: str) -> bool:
    """Return True if two calendars count the same days."""
    return first == second or {first, second} == {"standard", "proleptic_gregorian"}


def parse(attributes: Mapping[str, Any]) -> TimeUnit | None:
    """Return the unit of a variable, or None if that is no fixed length of time, as a month is not."""
    unit, since, date = (part.strip() for part in str(attributes.get("units", "")).lower().partition("since"))
    if not since:  # as for xarray, only a whole word is a duration: "ms" or "h" may mean anything
        return TimeUnit(_SECONDS[unit], None) if unit in _SECONDS and len(unit) > 2 else None
    if unit not in _SECONDS or not (match := _DATE.fullmatch(date)):
        return None
    year, month, day = (int(match[part] or 1) for part in ("year", "month", "day"))
    days = _day_number(year, month, day, calendar_of(attributes)) if 1 <= month <= 12 else None
    if days is None:
        return None
    hour, minute, second, zone_hours, zone_minutes = (
        Fraction(match[part] or 0) for part in ("hour", "minute", "second", "zone_hours", "zone_minutes")
    )
    zone = (zone_hours * 60 + zone_minutes) * (-1 if match["sign"] == "-" else 1)
    return TimeUnit(_SECONDS[unit], ((days * 24 + hour) * 60 + minute - zone) * 60 + second)


def _day_number(year: int, month: int, day: int, calendar: str) -> int | None:
    if calendar == "standard":
        calendar = "julian" if (year, month, day) < (1582, 10, 15) else "proleptic_gregorian"
    # The number of years whose 29 February, if they have one, is past.
    past = year if month > 2 else year - 1
    leap_days = {
        "noleap": 0,
        "all_leap": past,
        "julian": past // 4 - 2,  # so that 4 October 1582 is the day before the Gregorian 15th
        "proleptic_gregorian": past // 4 - past // 100 + past // 400,
    }
    if calendar == "360_day":
        return 360 * year + 30 * month + day
    if calendar not in leap_days:
        return None
    return 365 * year + leap_days[calendar] + sum(_MONTHS[: month - 1]) + day
