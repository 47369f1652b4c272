"""What the planner and the executor ask of an operation on stored arrays."""

import abc
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Self

from jax import Array
from jax.core import ShapedArray
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Primitive, jaxprs_in_params

from outsize.ir.graph import DType, Node, Value
from outsize.ir.primitives import internal_primitive
from outsize.storage import Sink, Source

source_info_util.register_exclusion(__file__)  # so that a plan gives the user's line


class Traffic(NamedTuple):
    """The bytes that an external operation moves, at most, besides writing its results once."""

    operands: list[int]  # read from each
    scratch: int = 0  # written to temporary arrays and read back
    scratch_peak: int = 0
    reread: int = 0  # read from temporary arrays beyond that


class Repeat(NamedTuple):
    """Goes through the last few ``stages`` again for as long as ``test`` says so, as an iteration does.

    ``test`` is given what the last of them wrote. For each pair in ``carried``, the first array then takes
    the place of the second. Those stages may use no other temporary array from before them.
    """

    stages: int
    test: Callable[[Sequence[Source]], bool]
    carried: Sequence[tuple[Value, Value]]


class Stage(NamedTuple):
    """Independent tasks, each of which is the call ``run(task, sources, sinks)``.

    ``reads`` and ``writes`` name those sources and sinks: operands, results, or new `Value`s, which are
    temporary arrays on disk. A task may be run again after a crash, or in another process. So ``run`` can be
    pickled, and no two tasks of an operation write the same element. A task may read what it or an earlier
    stage wrote to a temporary array, and may work in place on the elements that are its own.
    """

    run: Callable[[int, Sequence[Source], Sequence[Sink]], None]
    tasks: int
    reads: Sequence[Value]
    writes: Sequence[Value]
    repeat: Repeat | None = None


class Operation(abc.ABC):
    """An operation on stored arrays. A subclass is a frozen dataclass of its parameters, with a ``name``."""

    name: ClassVar[str]
    primitive: ClassVar[Primitive]

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            cls.primitive = internal_primitive(cls.name, lambda *xs, op: op.result_types(*xs), several=True)
            OPERATIONS[cls.name] = cls

    @abc.abstractmethod
    def result_types(self, *operands: ShapedArray) -> Sequence[ShapedArray]:
        """Return the shape and dtype of each result."""

    def __call__(self, *operands: Array) -> list[Array]:
        """Apply the operation in the function that a rewrite gives, and return the list of its results."""
        return self.primitive.bind(*operands, op=self)


OPERATIONS: dict[str, type[Operation]] = {}


class ExternalOp(Operation):
    """An operation that computes new arrays in stages. One of its tasks may hold ``memory`` bytes."""

    @property
    def label(self) -> str:
        """What a plan calls it."""
        return self.name.replace("_", " ")

    def least_memory(self) -> int | None:
        """Return the bytes that a task cannot do without, or None if it adapts to whatever it is given."""
        return None

    def divided(self) -> Self:
        """Return the operation with the same results in more and shorter tasks, for a cluster."""
        return self

    @abc.abstractmethod
    def cost(self, operands: Sequence[Value], results: Sequence[Value], memory: int) -> Traffic: ...

    @abc.abstractmethod
    def stages(self, operands: Sequence[Value], results: Sequence[Value], memory: int) -> list[Stage]: ...


class View(Operation):
    """An operation that shows its operands as one other array, and copies nothing."""

    needs_c_order: ClassVar[bool] = False  # if so, any other operand is copied to a plain file first

    @abc.abstractmethod
    def open(self, sources: Sequence[Source], dtype: DType) -> Source: ...

    @classmethod
    def instead_of(cls, node: Node) -> Self | None:
        """Return the view that equals a node, which the planner uses if tiles of the node are slow."""
        return None


def operation_of(node: Node) -> Operation | None:
    return node.params["op"] if node.name in OPERATIONS and "op" in node.params else None


def has_external_op(jaxpr: ClosedJaxpr) -> bool:
    """Return True if a jaxpr has an external operation at any depth, as one of a user's may be."""
    return any(
        (eqn.primitive.name in OPERATIONS and "op" in eqn.params)
        or any(map(has_external_op, jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def is_view(node: Node | None) -> bool:
    return node is not None and isinstance(operation_of(node), View)


def equal_view(node: Node) -> View | None:
    """Return a view that could take the place of a node, if there is one."""
    views = (kind.instead_of(node) for kind in OPERATIONS.values() if issubclass(kind, View))
    return next(filter(None, views), None)
