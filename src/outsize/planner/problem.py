"""What the planner is asked for, and how it says that a problem cannot be solved."""

from collections.abc import Callable
from dataclasses import dataclass

from outsize.external.base import is_view
from outsize.ir.graph import Graph, Node, Value
from outsize.machine import Machine
from outsize.planner import regions
from outsize.planner.locations import IN_MEMORY, ON_DISK, Location, view_location
from outsize.planner.plan import Pass


@dataclass(frozen=True)
class Problem:
    """All that a plan depends on besides the graph."""

    inputs: tuple[Location, ...]
    outputs: tuple[Location, ...]
    machine: Machine
    measure: Callable[[Pass], int] | None = None  # compiles a pass, and gives its kernel's temporary bytes
    is_inner: bool = False  # for a loop's body or a branch, whose results may be its own operands
    whole: bool = False  # asks for a plan with no loop at all
    may_copy_remote: bool = True  # whether scratch space has room for that

    def fixed_locations(self, graph: Graph) -> dict[Value, Location]:
        """Return the locations that the planner does not choose: of inputs, results, and regions' results."""
        fixed = dict(zip(graph.inputs, self.inputs, strict=True)) | dict.fromkeys(graph.constants, IN_MEMORY)
        return regions.named_locations(graph) | dict(zip(graph.outputs, self.outputs, strict=True)) | fixed


def expected_location(value: Value, known: dict[Value, Location], machine: Machine) -> Location:
    """Return where a value is, or where one of its size will probably be put."""
    if value in known:
        return known[value]
    if value.node and is_view(value.node):
        return view_location([expected_location(operand, known, machine) for operand in value.node.inputs])
    return IN_MEMORY if value.nbytes <= machine.large else ON_DISK


class TooLarge(Exception):
    """A node does not fit, however it is cut."""

    def __init__(self, node: Node | None, needed: int, chunked: tuple[Value, Location] | None = None) -> None:
        self.node, self.needed = node, needed
        self.chunked = chunked  # the file whose chunks take most of that memory, if one does


class Underestimated(TooLarge):
    """A pass that seemed to fit does not, by the compiler's account of its kernel."""
