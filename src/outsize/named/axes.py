"""Reads ``in_axes`` and ``out_axes``, and matches them to arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import jax

from outsize.errors import OutsizeError

# Where each name is in one array.
AxisPositions = dict[str, int]


class AxisError(OutsizeError, ValueError, TypeError):
    """Named axes, their sizes or their resources do not fit together."""


@dataclass(frozen=True)
class Axes:
    """The named axes of an array. A negative position counts from the end."""

    named: tuple[tuple[str, int], ...]
    least_rank: int = 0
    rank_is_exact: bool = False

    def positions(self, rank: int, array: str) -> AxisPositions:
        """Where the names are in an array that has ``rank`` axes."""
        if rank < self.least_rank or (self.rank_is_exact and rank > self.least_rank):
            hint = "End the list with ... to allow more." if rank > self.least_rank else "Name fewer axes."
            raise AxisError(
                f"xmap: {array} has rank {rank}, but its axes {dict(self.named)} call for rank "
                f"{self.least_rank}{'' if self.rank_is_exact else ' or more'}. {hint}"
            )
        positions = {name: position % rank for name, position in self.named}
        if len(set(positions.values())) < len(positions):
            raise AxisError(f"xmap: one axis of {array} has two names: {positions}. Give it one.")
        return positions


@dataclass(frozen=True)
class AxesTree:
    """A pytree prefix of `Axes`, in a hashable form."""

    role: str
    structure: Any
    leaves: tuple[Axes, ...]

    @classmethod
    def parse(cls, role: str, given: Any) -> "AxesTree":
        if role == "in_axes" and isinstance(given, list) and not _is_leaf(given):
            given = tuple(given)
        entries, structure = jax.tree.flatten_with_path(given, is_leaf=_is_leaf)
        leaves = [_parse(entry, role + jax.tree_util.keystr(path)) for path, entry in entries]
        return cls(role, structure, tuple(leaves))

    def for_each_leaf(self, tree: Any, labels: Sequence[str]) -> list[Axes]:
        """The axes of each leaf of ``tree``, whose names in messages are ``labels``."""
        try:
            subtrees = self.structure.flatten_up_to(tree)
        except (ValueError, TypeError):
            raise AxisError(
                f"xmap: {self.role} has the structure {self.structure}, which is not a prefix of "
                f"{jax.tree.structure(tree)}. Give one entry for each array, or one for a whole subtree."
            ) from None
        each = [axes for axes, subtree in zip(self.leaves, subtrees) for _ in jax.tree.leaves(subtree)]
        for axes, label in zip(each, labels):
            names = [name for name, _ in axes.named]
            if repeated := [name for name in names if names.count(name) > 1]:
                raise AxisError(
                    f"xmap: {self.role} repeats the name {repeated[0]!r} for {label}. "
                    "Give each axis of an array its own name."
                )
        return each


def agreed_sizes(
    given: Mapping[str, Any], avals: Sequence[Any], positions: Sequence[AxisPositions], labels: Sequence[str]
) -> dict[str, Any]:
    """The size of every name, from the arguments and from those ``given``."""
    claims = [
        (name, aval.shape[position], f"axis {position} of argument {label}")
        for aval, named, label in zip(avals, positions, labels)
        for name, position in named.items()
    ]
    first: dict[str, tuple[Any, str]] = {}
    for name, size, source in claims + [(name, size, "axis_sizes") for name, size in given.items()]:
        known, known_source = first.setdefault(name, (size, source))
        if size != known:
            raise AxisError(
                f"xmap: the axis {name!r} has size {known} in {known_source}, but size {size} in {source}. "
                "Make the sizes equal, or use two names."
            )
    return {name: size for name, (size, _) in first.items()}


def _is_leaf(entry: Any) -> bool:
    if isinstance(entry, dict):
        return all(isinstance(key, Integral) and isinstance(name, str) for key, name in entry.items())
    if type(entry) in (list, tuple):
        marks = [item for item in entry if item is not None]
        # A tuple of nothing but None is a tuple of arguments.
        return all(m is ... or isinstance(m, str) for m in marks) and (bool(marks) or type(entry) is list)
    return entry is None


def _parse(entry: Any, where: str) -> Axes:
    if not _is_leaf(entry):
        raise AxisError(
            f"xmap: {where} is {entry!r}, which names no axes. Write {{0: 'i'}} or ['i', ...] with strings "
            "for names, or {} for an array with no named axes."
        )
    if entry is None or isinstance(entry, dict):
        named = tuple((name, int(position)) for position, name in (entry or {}).items())
        return Axes(named, max((p + 1 if p >= 0 else -p for _, p in named), default=0))
    if entry.count(...) > 1:
        raise AxisError(f"xmap: {where} is {entry!r}. Use at most one ellipsis.")
    gap = entry.index(...) if ... in entry else len(entry)
    named = tuple(
        (name, i if i < gap else i - len(entry)) for i, name in enumerate(entry) if isinstance(name, str)
    )
    return Axes(named, len(entry) - entry.count(...), ... not in entry)
