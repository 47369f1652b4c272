"""The memory budget and the scratch space that calls use."""

import functools
import math
import numbers
import re
from dataclasses import dataclass
from typing import Any

from outsize.errors import BudgetError
from outsize.running import memory
from outsize.storage import Scratch

Size = int | float | str
_SIZE = re.compile(r"\s*(\d[\d_]*\.?\d*(?:e\d+)?|\.\d+)\s*(?:([kmgtp])(i?))?(b|bytes?)?\s*", re.IGNORECASE)


def parse_size(size: Size, name: str = "budget") -> int:
    """Bytes, from a number or from text such as ``"1GB"`` or ``"512 mib"``."""
    count: Any = size
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, prefix, binary, _ = match.groups()
        power = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
        count = float(number.replace("_", "")) * (1024 if binary else 1000) ** power
    if isinstance(count, bool) or not isinstance(count, numbers.Real) or not 1 <= float(count) < math.inf:
        raise BudgetError(
            f'The {name} {size!r} is not a size. Give a positive number of bytes, or text such as "2GB" or "512 MiB".'
        )
    return int(float(count))


@functools.cache
def _default_budget() -> int:
    # Fixed at first use, so that plans are not made anew whenever free memory changes.
    return max(memory.available() // 2 >> 20, 1) << 20


@dataclass(frozen=True)
class Settings:
    chosen_budget: int | None
    scratch: Scratch

    @property
    def budget(self) -> int:
        return self.chosen_budget or _default_budget()


_default = Settings(None, Scratch())


def current() -> Settings:
    return _default


def set_memory_budget(
    size: Size, *, scratch_dir: Any = None, scratch_limit: Size | None = None, allow_tmpfs: bool = False
) -> None:
    global _default
    limit = None if scratch_limit is None else parse_size(scratch_limit, "scratch_limit")
    _default = Settings(parse_size(size), Scratch(scratch_dir, limit, allow_tmpfs))
