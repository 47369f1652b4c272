"""What a `DiskArray` holds: stored elements, or the step that will compute them."""

import weakref
from typing import Protocol

from jax.core import ShapedArray

from outsize.disk.traits import Call
from outsize.storage import Source


class Producer(Protocol):
    """The operation that will compute a lazy value."""

    def store(self, result: "LazyValue") -> None: ...


class _Token:
    """Lives as long as some contents of one shape do."""


live_shapes: weakref.WeakValueDictionary[tuple[int, ...], _Token] = weakref.WeakValueDictionary()


class LazyValue:
    """An array's value, which never changes. Nothing points back at it, so its file goes when it does."""

    def __init__(self, aval: ShapedArray, source: Source | None = None, step: Producer | None = None) -> None:
        self.aval, self.source, self.step = aval, source, step
        self.owner: weakref.ref[object] | None = None
        self.predecessor: weakref.ref[LazyValue] | None = None  # which gave it its file, by donation
        self.extremes: dict[bytes, Call] = {}  # the calls that took a maximum or minimum, by its digest
        self._token = live_shapes.setdefault(aval.shape, _Token())

    @property
    def is_held(self) -> bool:
        """Whether an array still stands for these contents, and not only later steps."""
        return self.owner is not None and self.owner() is not None

    def stored(self) -> Source:
        if step := self.step:
            step.store(self)
        assert self.source is not None
        return self.source

    def settle(self, source: Source) -> None:
        """Keep the elements, and let go of what they were computed from."""
        if self.source is None:  # another thread may have been first
            self.source, self.step = source, None
