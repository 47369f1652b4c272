"""Joining files whose arrays name their axes, as those of NetCDF and xarray do.

One dimension is joined: the one along which the files differ. Along every other they must agree.
"""

import dataclasses
import functools
import itertools
import posixpath
import warnings
from collections.abc import Hashable, Sequence
from fractions import Fraction

import numpy as np

from outsize.errors import StorageError
from outsize.storage import boxes, cf, times
from outsize.storage.base import Index, Layout, Source
from outsize.storage.chunked import CELL
from outsize.storage.contents import Contents, Labels, LeftOut
from outsize.storage.joined import JoinedSource

_SAMPLES = 1024  # of a coordinate, to choose the dimension and to order the files
_NOT_A_TIME = np.iinfo(np.int64).min  # how xarray stores NaT

_BY_HAND = "Open each file by itself, or combine them with xarray and pass its array to oz.open."


class Member:
    """One of the files to join, with all its arrays listed and decoded."""

    def __init__(self, contents: Contents, name: str) -> None:
        self.contents = dataclasses.replace(contents, arrays={**contents.arrays, **contents.coordinates})
        self.name = name
        self.labels = functools.cache(self._labels)

    def _labels(self, key: str | None) -> Labels:
        return self.contents.labels[key]() if key in self.contents.labels else Labels()

    def find(self, name: str, beside: str | None) -> str | None:
        """Return the key that a name has in the group of an array, or in the nearest one above."""
        groups = itertools.accumulate((beside or "").split("/")[:-1], posixpath.join, initial="")
        keys = [posixpath.join(group, name) for group in groups]
        return next((key for key in reversed(keys) if key in self.contents.labels), None)

    def coordinate(self, dim: str, beside: str | None) -> str | None:
        key = self.find(dim, beside)
        return key if key is not None and self.labels(key).dims[:1] == (dim,) else None

    def time_attributes(self, key: str | None) -> dict[str, object]:
        """Return an array's attributes. The bounds of a time take their units from that time."""
        labels = self.labels(key)
        if "units" not in labels.attributes:
            for dim in filter(None, labels.dims):
                owner = self.labels(coordinate) if (coordinate := self.coordinate(dim, key)) else Labels()
                bounds = {str(owner.attributes.get(name)) for name in ("bounds", "climatology")}
                if posixpath.basename(key or "") in bounds:
                    return {**owner.attributes, **labels.attributes}
        return dict(labels.attributes)


class NamedJoin:
    """The arrays of several files, joined along one named dimension.

    ``members`` tell the dimensions and coordinates, and ``tables`` give the arrays as they were asked for.
    With ``may_sort``, the files are put in the order of their coordinates.
    """

    def __init__(
        self, members: list[Member], tables: list[Contents], *, may_sort: bool, decode: bool
    ) -> None:
        self.members, self.tables, self.decode = members, tables, decode
        self._samples = functools.cache(self._read_samples)
        self._is_shared = functools.cache(self._compare_whole)
        first = members[0]
        keys = sorted(first.contents.labels, key=lambda key: -len(first.labels(key).dims))
        self._users: dict[str, list[str | None]] = {}  # the arrays that have each dimension
        for key in keys:
            for dim in filter(None, first.labels(key).dims):
                self._users.setdefault(dim, []).append(key)
        self.dim = self._choose(first.labels(keys[0]).dims[0])
        if self.dim is not None:
            self._order(self.dim, may_sort)

    # The dimension to join, and the order of the files

    def _choose(self, leading: str | None) -> str | None:
        """Return the dimension to join, or None for a first axis that has no name."""
        records = list(filter(self._is_record, self._users))
        differing = [dim for dim, users in self._users.items() if self._mismatch(dim, users[0])]
        candidates = [
            *(dim for dim in records if dim in differing),
            *(dim for dim in differing if self._continues(dim)),
            *records,
        ]
        if candidates:
            return candidates[0]
        if leading is None or self._coordinates(leading) is None:
            return leading
        cause = (
            self._mismatch(differing[0], self._users[differing[0]][0])
            if differing
            else f"they have the same coordinates along {', '.join(self._users)}, and none is a time"
        )
        raise StorageError(f"Found no dimension along which to join {self._files}: {cause}. {_BY_HAND}")

    def _is_record(self, dim: str) -> bool:
        is_unlimited = dim in self.members[0].labels(self._users[dim][0]).unlimited
        return is_unlimited or dim.lower() == "time" or self._holds_dates(dim)

    def _holds_dates(self, dim: str) -> bool:
        first = self.members[0]
        key = first.coordinate(dim, self._users[dim][0])
        if key is not None and times.counts_from_a_date(first.labels(key).attributes):
            return True
        coordinates = self._coordinates(dim)
        return coordinates is not None and coordinates[0].dtype.kind == "M"

    def _continues(self, dim: str) -> bool:
        """Return True if each file holds another stretch of a dimension, and not the same one differently."""
        coordinates = self._coordinates(dim)
        if coordinates is not None:
            if _sequence(coordinates) is not None:
                return True
            is_shuffled = all(_are_equal(np.sort(coordinates[0]), np.sort(c)) for c in coordinates)
            if is_shuffled or coordinates[0].dtype.kind == "f":
                return False
        return all(self.members[0].labels(key).dims[0] == dim for key in self._users[dim])

    def _order(self, dim: str, may_sort: bool) -> None:
        coordinates = self._coordinates(dim)
        if not may_sort or coordinates is None or coordinates[0].dtype.kind not in "iufmM":
            return
        order = _sequence(coordinates)
        if order is not None:
            self.members, self.tables = [self.members[k] for k in order], [self.tables[k] for k in order]
            self._samples.cache_clear()
        elif self._holds_dates(dim) and all(_direction(c) is not None for c in coordinates):
            raise StorageError(
                f"The values of {dim} overlap in {self._files}, so they have no order. Narrow the pattern, "
                "or give a list of the files, which is joined as it stands."
            )

    @property
    def _files(self) -> str:
        return f"{self.members[0].name} and {len(self.members) - 1} more"

    # Coordinates

    def _coordinates(self, dim: str) -> list[np.ndarray] | None:
        return self._samples(self.members[0].coordinate(dim, self._users[dim][0]))

    def _read_samples(self, key: str | None) -> list[np.ndarray] | None:
        """Return a coordinate's values in each file, or a sample of them. None if they cannot be compared."""
        if key is None or not all(key in member.contents.labels for member in self.members):
            return None
        labels = [member.labels(key) for member in self.members]
        if all(label.load for label in labels):
            return [label.load() for label in labels if label.load]
        if any(label.load or len(label.dims) != 1 for label in labels):
            return None
        self._check_calendars(key)
        try:
            parts = self._in_one_unit(key, [member.contents.open(key) for member in self.members])
        except LeftOut:
            return None
        return list(map(_sample, parts))

    def _mismatch(self, dim: str, key: str | None) -> str | None:
        """Describe how a dimension of an array differs between the files, if it does."""
        first, *others = self.members
        coordinate = first.coordinate(dim, key)
        coordinates = self._samples(coordinate)
        length = first.labels(key).length(dim)
        for k, member in enumerate(others, 1):
            other = member.labels(key).length(dim)
            if other not in (None, length):
                return f"{dim} has length {length} in {first.name} and {other} in {member.name}"
            if coordinates is not None and not _are_equal(coordinates[0], coordinates[k]):
                is_reversed = _are_equal(coordinates[0], coordinates[k][::-1])
                how = "runs the other way" if is_reversed else "has other values"
                return f"{dim} {how} in {member.name} than in {first.name}"
            if coordinates is None and coordinate is not None:
                units = [m.labels(coordinate).attributes.get("units") for m in (first, member)]
                if None not in units and str(units[0]) != str(units[1]):
                    return f"{dim} is in {units[0]!r} in {first.name} and in {units[1]!r} in {member.name}"
        return None

    # Arrays

    def open(self, key: str | None) -> Source:
        first, name = self.members[0], "the arrays" if key is None else repr(key)
        for member, table in zip(self.members, self.tables):
            if key not in table.arrays:
                raise LeftOut(f"Cannot join {name}, which {member.name} lacks. Leave out that file.")
        parts = [table.open(key) for table in self.tables]
        dims = first.labels(key).dims
        for member in self.members:
            if member.labels(key).dims != dims:
                raise StorageError(
                    f"Cannot join {name}: its dimensions are {dims} in {first.name} and "
                    f"{member.labels(key).dims} in {member.name}. {_BY_HAND}"
                )
        axis = dims.index(self.dim) if self.dim in dims else 0 if dims[:1] == (None,) else None
        if cause := self._grid_mismatch(key):
            raise StorageError(f"Cannot join {name} along {self.dim or 'axis 0'}: {cause}. {_BY_HAND}")
        if not self.decode:
            self._check_packing(key)
        self._check_calendars(key)
        parts = self._in_one_unit(key, parts, may_convert=self.decode)
        self._warn_of_units(key)
        if axis is None:
            return self._require_equal(key, parts)
        return JoinedSource(parts, axis, np.result_type(*(part.dtype for part in parts)))

    def _grid_mismatch(self, key: str | None) -> str | None:
        first, labels = self.members[0], self.members[0].labels(key)
        dims = [dim for dim in labels.dims if dim not in (None, self.dim)]
        if cause := next(filter(None, (self._mismatch(dim, key) for dim in dims)), None):
            return cause
        # What the samples cannot tell: long coordinates, and those of several dimensions.
        long = [first.coordinate(dim, key) for dim in dims if (labels.length(dim) or 0) > _SAMPLES]
        listed = [first.find(name, key) for name in str(labels.attributes.get("coordinates", "")).split()]
        for coordinate in filter(None, long + listed):
            along = first.labels(coordinate)
            if (
                along.dims
                and self.dim not in along.dims
                and not along.load
                and not self._is_shared(coordinate)
            ):
                return f"its coordinate {coordinate} differs between {self._files}"
        return None

    def _compare_whole(self, key: str) -> bool:
        try:
            parts = [member.contents.open(key) for member in self.members if key in member.contents.arrays]
            parts = self._in_one_unit(key, parts) if len(parts) == len(self.members) else parts
        except LeftOut:
            return True  # nothing can be told from it
        return all(_have_equal_values(parts[0], part) for part in parts[1:])

    def _require_equal(self, key: str | None, parts: list[Source]) -> Source:
        for part in parts[1:]:
            if not _have_equal_values(parts[0], part):
                raise LeftOut(
                    f"{part.name} differs from {parts[0].name}, and has no {self.dim or 'axis'} to be "
                    "joined along. Open it in each file by itself."
                )
        return parts[0]

    def _check_packing(self, key: str | None) -> None:
        first = self.members[0]
        for member, attribute in itertools.product(self.members, cf.ATTRIBUTES):
            a, b = (np.ravel(m.labels(key).attributes.get(attribute, ())) for m in (first, member))
            if not _are_equal(a[a == a], b[b == b]):
                raise StorageError(
                    f"The {attribute} of {key!r} differs between {first.name} and {member.name}, so its "
                    "stored numbers cannot be joined. Leave out decode=False."
                )

    def _check_calendars(self, key: str | None) -> None:
        attributes = [member.time_attributes(key) for member in self.members]
        if times.counts_from_a_date(attributes[0]):
            calendars = list(map(times.calendar_of, attributes))
            for member, calendar in zip(self.members, calendars):
                if not times.are_comparable(calendars[0], calendar):
                    raise StorageError(
                        f"Cannot join {key!r}: its calendar is {calendars[0]} in {self.members[0].name} and "
                        f"{calendar} in {member.name}. Convert them to one calendar with xarray."
                    )

    def _in_one_unit(self, key: str | None, parts: list[Source], may_convert: bool = True) -> list[Source]:
        """Return the parts with their times in the unit, and from the origin, of the first."""
        attributes = [member.time_attributes(key) for member in self.members]
        wanted, converted = times.parse(attributes[0]), []
        for part, own in zip(parts, attributes):
            unit, texts = times.parse(own), [str(a.get("units", "no unit")) for a in (attributes[0], own)]
            dated = [times.counts_from_a_date(a) for a in (attributes[0], own)]
            if wanted and unit and unit != wanted and dated[0] == dated[1] and may_convert:
                part = _Rebased(part, *unit.in_terms_of(wanted))
            elif unit != wanted if wanted and unit else any(dated) and texts[0] != texts[1]:
                raise LeftOut(
                    f"{parts[0].name} is in {texts[0]!r} and {part.name} in {texts[1]!r}, which cannot be "
                    f"joined{'' if may_convert else ' with decode=False'}. {_BY_HAND}"
                )
            converted.append(part)
        return converted

    def _warn_of_units(self, key: str | None) -> None:
        """Warn rather than refuse, since "K" and "kelvin" are one unit."""
        attributes = [member.labels(key).attributes for member in self.members]
        units = dict.fromkeys(str(a["units"]) for a in attributes if "units" in a)
        if len(units) > 1 and not all(times.parse(a) for a in attributes if "units" in a):
            warnings.warn(
                f"{key!r} has the units {' and '.join(map(repr, units))} in {self._files}. "
                "Its values are joined as they are.",
                stacklevel=2,
            )


def _sample(source: Source) -> np.ndarray:
    """Read a coordinate, or evenly spaced values of a long one, among them its two ends."""
    (length,) = source.shape
    rows = np.unique(np.linspace(0, length - 1, min(length, _SAMPLES)).round().astype(np.int64))
    values = np.empty(len(rows), source.dtype)
    source.take(rows, (), values)
    return values


def _direction(values: np.ndarray) -> int | None:
    """Return 1 if the values rise, -1 if they fall, 0 if they do neither, and None if they do both."""
    rises, falls = np.all(values[1:] >= values[:-1]), np.all(values[1:] <= values[:-1])
    return int(rises) - int(falls) if rises or falls else None


def _sequence(coordinates: Sequence[np.ndarray]) -> list[int] | None:
    """Return the order in which stretches of a coordinate continue each other, if there is one."""
    if any(values.dtype.kind not in "iufmM" for values in coordinates):
        return None
    directions = set(map(_direction, coordinates)) - {0}
    if None in directions or len(directions) > 1:
        return None
    filled = [k for k, values in enumerate(coordinates) if values.size]
    filled.sort(key=lambda k: (coordinates[k][0], coordinates[k][-1]), reverse=directions == {-1})
    for before, after in itertools.pairwise(coordinates[k] for k in filled):
        overlap = before[-1] < after[0] if directions == {-1} else before[-1] > after[0]
        if overlap or before[0] == after[0]:  # two files may share the value at which they meet
            return None
    return filled + [k for k, values in enumerate(coordinates) if not values.size]


def _are_equal(a: np.ndarray, b: np.ndarray) -> bool:
    """Compare arrays, with NaN equal to NaN, and floats at the lesser of their precisions."""
    if a.dtype.kind == b.dtype.kind == "f":
        narrower = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
        a, b = a.astype(narrower), b.astype(narrower)
    return a.shape == b.shape and bool(np.all((a == b) | ((a != a) & (b != b))))


def _have_equal_values(a: Source, b: Source) -> bool:
    if a.shape != b.shape:
        return False
    cell = getattr(a, "cell", None) or boxes.fit(a.shape, CELL // a.dtype.itemsize)
    for corner, place in boxes.tiles(a.shape, cell):
        blocks = [np.empty(boxes.size_of(place), source.dtype) for source in (a, b)]
        a.read(corner, blocks[0])
        b.read(corner, blocks[1])
        if not _are_equal(*blocks):
            return False
    return True


class _Rebased(Source):
    """Times in another unit, or from another origin. Integers stay exact if they can."""

    def __init__(self, stored: Source, factor: Fraction, shift: Fraction) -> None:
        self.stored, self.factor, self.shift = stored, factor, shift
        is_whole = factor.denominator == shift.denominator == 1 and abs(shift) < 2**62
        self.dtype = np.dtype(np.int64 if is_whole and stored.dtype.kind in "iu" else np.float64)
        self.shape, self.name = stored.shape, stored.name
        layout = stored.layout
        self.layout = Layout(
            layout.order, layout.chunks, layout.workspace + 2 * CELL, False, layout.is_remote
        )

    def read(self, start: Index, out: np.ndarray) -> None:
        for corner, place in boxes.tiles(out.shape, boxes.fit(out.shape, CELL // 16)):
            stored = np.empty(out[place].shape, self.stored.dtype)
            self.stored.read([first + skip for first, skip in zip(start, corner)], stored)
            boxes.narrow(self._convert(stored), out[place], self.name)

    def _convert(self, stored: np.ndarray) -> np.ndarray:
        is_missing = stored == _NOT_A_TIME if stored.dtype == np.int64 else np.False_
        scaled = stored.astype(np.float64) * self.factor.numerator / self.factor.denominator
        rounded = np.where(is_missing, np.nan, scaled + float(self.shift))
        if self.dtype.kind == "f":
            return rounded
        if np.any(abs(rounded) >= 2.0**63):
            raise StorageError(f"{self.name} overflows in the first file's unit of time. {_BY_HAND}")
        return np.where(is_missing, stored, stored.astype(np.int64) * int(self.factor) + int(self.shift))

    def check(self) -> None:
        self.stored.check()

    def identity(self) -> Hashable:
        return self.stored.identity(), str(self.factor), str(self.shift)
