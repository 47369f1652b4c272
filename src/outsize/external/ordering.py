"""The rewrites of sorts, searches and compactions, in the order in which each prepares for the next."""

from outsize.external.extremes import sort_only_an_end
from outsize.external.nonzero import stream_by_masks
from outsize.external.searches import merge_memberships, merge_searches
from outsize.external.sort import sort_what_is_used
from outsize.ir.editing import edited
from outsize.ir.graph import Graph
from outsize.rewrites.library_calls import respell_calls
from outsize.rewrites.permutations import carry_through_sorts, undo_sorts
from outsize.rewrites.registry import RewriteContext, graph_rewrite
from outsize.rewrites.selection import select_ranks, sum_unsorted

_CONCERNED = frozenset({"cumsum", "reduce_and", "reduce_or", "sort", "top_k"})


@graph_rewrite
def reorder(graph: Graph, context: RewriteContext) -> Graph:
    if not graph.calls() and _CONCERNED.isdisjoint(node.name for node in graph.nodes):
        return graph
    for stage in (
        respell_calls,
        merge_memberships,
        merge_searches,
        sum_unsorted,
        undo_sorts,
        carry_through_sorts,
    ):
        graph = edited(graph, stage(graph, context))
    # Each of these reads a few elements of what a sort carried, which may come from another sort.
    earlier = None
    while graph is not earlier:
        earlier = graph
        for stage in (sort_only_an_end, select_ranks):
            graph = edited(graph, stage(graph, context))
    for stage in (stream_by_masks, sort_what_is_used):
        graph = edited(graph, stage(graph, context))
    return graph
