"""The memory budget and the scratch space that calls use."""

import contextlib
import functools
import math
import numbers
import re
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from outsize.errors import BudgetError, format_bytes
from outsize.storage import Scratch
from outsize.storage.files import PathLike
from outsize.system import resources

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
            f"The {name} {size!r} is not a size. "
            'Give a positive number of bytes, or text such as "2GB" or "512 MiB".'
        )
    return int(float(count))


def parse_budget(size: Size) -> int:
    """Return the bytes of a budget for this machine, with a warning if the machine has fewer."""
    budget = parse_size(size)
    if budget > resources.installed():
        warnings.warn(
            f"The budget of {format_bytes(budget)} is more than the {format_bytes(resources.installed())} "
            "of memory that this process can have, so the system may kill it. Lower the budget.",
            stacklevel=4,
        )
    return budget


@functools.cache
def _default_budget() -> int:
    # Fixed at first use, so that plans are not made anew whenever free memory changes.
    return max(resources.available() // 2 >> 20, 1) << 20


@dataclass(frozen=True)
class Settings:
    chosen_budget: int | None
    scratch: Scratch

    @property
    def budget(self) -> int:
        return self.chosen_budget or _default_budget()


@dataclass(eq=False)
class _Block:
    settings: Settings
    thread: int | None


_UNSET = Settings(None, Scratch())
_scopes = [_Block(_UNSET, None)]  # the process's own, then the open blocks of every thread


def _innermost(fallback: int) -> _Block:
    thread, scopes = threading.get_ident(), _scopes[::-1]
    return next((scope for scope in scopes if scope.thread == thread), scopes[fallback])


def current() -> Settings:
    """Those of this thread's innermost block; a thread with none shares the latest block of another."""
    latest = _scopes[-1]
    return (latest if latest.thread is None else _innermost(fallback=0)).settings


def parse(size: Size | None, directory: PathLike | None, limit: Size | None, allow_tmpfs: bool) -> Settings:
    """Settings from a user's arguments."""
    budget = None if size is None else parse_budget(size)
    if directory is None and limit is None and not allow_tmpfs:
        return Settings(budget, _UNSET.scratch)
    scratch = Scratch(directory, None if limit is None else parse_size(limit, "scratch_limit"), allow_tmpfs)
    _ = scratch.directory  # refuses an unfit folder now, rather than in the middle of some run
    return Settings(budget, scratch)


def replace(settings: Settings) -> None:
    """Use ``settings`` until this thread's innermost block ends, or for good."""
    _innermost(fallback=-1).settings = settings


@contextlib.contextmanager
def using(settings: Settings) -> Iterator[None]:
    """Use ``settings`` for a block. If they name no scratch space, the current one stays."""
    if settings.scratch is _UNSET.scratch:
        settings = Settings(settings.chosen_budget, current().scratch)
    scope = _Block(settings, threading.get_ident())
    _scopes.append(scope)
    try:
        yield
    finally:
        _scopes.remove(scope)
