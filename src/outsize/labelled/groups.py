"""Turning a loop over groups back into one computation.

xarray computes a grouped result one group at a time, and concatenates. So do users' loops over years, and
`open_mfdataset` over files. Here the parts are walked down together, for as long as they do the same thing,
to the one array that they were cut from or the files that they were read from. A mean for each of 366 days
becomes one reduction by group, which reads the data once and is planned once.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from outsize.labelled import leaves, reducing, shaping
from outsize.labelled.expression import Batched, Expression, Require, expression, replaced
from outsize.labelled.shaping import Take

Members = tuple[Expression, ...]  # the same step of each group

_FEWEST = 4  # fewer parts are as cheap one by one
_DEEPEST = 100


class _Unlike(Exception):
    """The groups do different things."""


def concatenated(parts: Sequence[Expression], axis: int) -> Expression:
    """Return parts of one dtype, joined along an axis."""
    parts = [part for part in parts if part.shape[axis]] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    if len(parts) < _FEWEST and not all(map(leaves.is_stored, parts)):
        return shaping.side_by_side(parts, axis)
    with contextlib.suppress(_Unlike):
        return _Loop().in_sequence(tuple(parts), axis)
    return _by_form(parts, axis)


def _by_form(parts: Sequence[Expression], axis: int) -> Expression:
    """Batch the groups of each size, for steps such as a median that have no form by group."""
    alike = collections.defaultdict(list)
    for k, part in enumerate(parts):
        alike[part.form, part.shape].append(k)
    batches, order = list[Expression](), list[int]()
    for numbers in alike.values():
        members = tuple(parts[k] for k in numbers)
        with contextlib.suppress(_Unlike):
            if len(members) > 1:
                rows = shaping.moved(_Loop().stacked(members), 0, axis)
                shape = replaced(members[0].shape, axis, len(members) * members[0].shape[axis])
                members = (shaping.reshaped(rows, shape),)
        batches += members
        order += numbers
    if len(parts) - len(batches) < _FEWEST - 1:
        return shaping.side_by_side(parts, axis)
    starts = np.cumsum([0, *(part.shape[axis] for part in parts)])
    places = np.concatenate([np.arange(starts[k], starts[k + 1]) for k in order])
    return shaping.take(shaping.side_by_side(batches, axis), axis, np.argsort(places))


def _is_shared(members: Members) -> bool:
    return all(member is members[0] for member in members)


def _columns(members: Members) -> Iterator[Members]:
    first = members[0]
    if not first.operands or any(
        (x.operation, len(x.operands)) != (first.operation, len(first.operands)) for x in members
    ):
        raise _Unlike
    return zip(*(member.operands for member in members))


def _cuts(members: Members) -> tuple[Expression, int, np.ndarray] | None:
    """Return the array that all members were cut from, the axis, and their positions one after another."""
    steps = [x.operation for x in members if isinstance(x.operation, Take)]
    if len(steps) < len(members) or len({(x.operands[0], step.axis) for x, step in zip(members, steps)}) > 1:
        return None
    return members[0].operands[0], steps[0].axis, np.concatenate([step.positions for step in steps])


def _held(members: Members) -> list[np.ndarray]:
    arrays = [array for array in map(leaves.held, members) if array is not None]
    return arrays if len(arrays) == len(members) else []


class _Loop:
    """Joins the members of one loop.

    Elements of all groups are kept in the order that they had before they were cut out, so that nothing is
    shuffled on its way to a reduction.
    """

    def __init__(self) -> None:
        self._orders: dict[tuple[int, ...], np.ndarray] = {}  # by the lengths of the groups
        self._done: dict[tuple[Members, int | None], Expression | None] = {}
        self._depth = 0

    def in_sequence(self, members: Members, axis: int) -> Expression:
        """Return the members, one after another along an axis."""
        mixed = self.mixed(members, axis)
        return shaping.take(mixed, axis, np.argsort(self._order(members, axis)))

    def mixed(self, members: Members, axis: int) -> Expression:
        """Return the members joined along an axis, in the order of `_order`."""
        return self._once(members, axis, functools.partial(self._mixed, members, axis))

    def stacked(self, members: Members) -> Expression:
        """Return the members along a new first axis."""
        return self._once(members, None, functools.partial(self._stacked, members))

    def _once(self, members: Members, axis: int | None, join: Callable[[], Expression]) -> Expression:
        if (members, axis) not in self._done:
            self._done[members, axis] = None
            shapes = {x.shape if axis is None else replaced(x.shape, axis, 1) for x in members}
            if len(shapes) == 1 and len({x.dtype for x in members}) == 1 and self._depth < _DEEPEST:
                self._depth += 1
                with contextlib.suppress(_Unlike):
                    self._done[members, axis] = join()
                self._depth -= 1
        if (joined := self._done[members, axis]) is None:
            raise _Unlike
        return joined

    def _order(self, members: Members, axis: int, positions: np.ndarray | None = None) -> np.ndarray:
        """Return which element of the members in sequence is at each place. The first to ask settles it."""
        lengths = tuple(member.shape[axis] for member in members)
        if lengths not in self._orders:
            by_place = np.arange(sum(lengths)) if positions is None else np.argsort(positions, kind="stable")
            self._orders[lengths] = by_place
        return self._orders[lengths]

    def _codes(self, members: Members, axis: int) -> np.ndarray:
        codes = np.repeat(np.arange(len(members)), [member.shape[axis] for member in members])
        return codes[self._order(members, axis)]

    def _mixed(self, members: Members, axis: int) -> Expression:
        first, lengths = members[0], [member.shape[axis] for member in members]
        if arrays := _held(members):
            return leaves.from_numpy(np.concatenate(arrays, axis).take(self._order(members, axis), axis))
        if all(map(leaves.is_stored, members)):
            return shaping.take(leaves.joined(members, axis), axis, self._order(members, axis))
        if (cuts := _cuts(members)) and cuts[1] == axis:
            return shaping.take(cuts[0], axis, cuts[2][self._order(members, axis, cuts[2])])
        if set(lengths) == {1}:
            return self._for_each_element(members, members, axis)
        if (inner := first.operation.operand_axis(axis)) is None or _is_shared(members):
            raise _Unlike
        columns = list(_columns(members))
        # Those that run along the axis go first, to settle the order.
        whole = {c: self.mixed(c, inner) for c in columns if [x.shape[inner] for x in c] == lengths}
        operands = [
            whole.get(c) or (c[0] if _is_shared(c) else self._for_each_element(c, members, axis))
            for c in columns
        ]
        return expression(first.operation, operands, replaced(first.shape, axis, sum(lengths)), first.dtype)

    def _for_each_element(self, values: Members, members: Members, axis: int) -> Expression:
        """Return, for each element of the members, its group's value, which has length 1 on the axis."""
        rows = self.stacked(values)
        table = shaping.arranged(rows, [0 if k == axis else k + 1 for k in range(rows.ndim - 1)])
        return shaping.take(table, axis, self._codes(members, axis))

    def _stacked(self, members: Members) -> Expression:
        first, count = members[0], len(members)
        if _is_shared(members):
            return shaping.broadcast(first, (count, *first.shape))
        if arrays := _held(members):
            return leaves.from_numpy(np.stack(arrays))
        if all(map(leaves.is_stored, members)) and first.ndim:
            return leaves.joined([leaves.as_row(member) for member in members], 0)
        if cuts := _cuts(members):
            whole, axis, positions = cuts
            shape = replaced(first.shape, axis, count, first.shape[axis])
            return shaping.moved(shaping.reshaped(shaping.take(whole, axis, positions), shape), axis, 0)
        columns, operation = list(_columns(members)), first.operation
        if isinstance(operation, reducing.Reduce):
            for axis in operation.axes:
                with contextlib.suppress(_Unlike):
                    return self._reduced(operation, columns[0], axis)
        if isinstance(operation, shaping.Rearrange):  # as such, it folds with its neighbours
            order = [None if axis is None else axis + 1 for axis in operation.order]
            return shaping.arranged(self.stacked(columns[0]), [0, *order])
        has_rows = tuple(isinstance(operation, Require) or not _is_shared(column) for column in columns)
        operands = [self.stacked(c) if has else c[0] for c, has in zip(columns, has_rows)]
        batched = operation if isinstance(operation, Require) else Batched(operation, has_rows)
        return expression(batched, operands, (count, *first.shape), first.dtype)

    def _reduced(self, operation: reducing.Reduce, members: Members, axis: int) -> Expression:
        if all(member.shape[axis] <= 1 for member in members):
            raise _Unlike
        mixed = reducing.reduce(operation.monoid, self.mixed(members, axis), set(operation.axes) - {axis})
        table = reducing.by_group(operation.monoid, mixed, axis, self._codes(members, axis), len(members))
        return shaping.arranged(table, [axis, *(None if k == axis else k for k in range(table.ndim))])
