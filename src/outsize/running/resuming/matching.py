"""Telling whether a saved state belongs to this call."""

from collections.abc import Sequence
from typing import Any

from outsize.errors import StorageError
from outsize.program.graph import Graph
from outsize.running.arrays import Stored
from outsize.running.resuming import fingerprints
from outsize.running.resuming.journal import Journal, Record, refusal
from outsize.running.resuming.shelf import Shelf
from outsize.storage import Source
from outsize.storage.opening import open_arrays


def identify(journal: Journal, graph: Graph, inputs: Sequence[Stored], is_on_cluster: bool) -> Record:
    """What tells this call from others. Raises if the journal holds the state of another."""
    call: Record = {
        "software": fingerprints.of_software(),
        "is_on_cluster": is_on_cluster,
        "program": fingerprints.of_graph(graph),
        "inputs": [fingerprints.of_array(array) for array in inputs],
    }
    saved, folder = journal.saved or call, journal.folder
    if saved["software"] != call["software"]:
        raise refusal(folder, f"it ran with {saved['software']}, and this is {call['software']}")
    if saved["is_on_cluster"] != is_on_cluster:
        raise refusal(folder, f"it ran {'without' if is_on_cluster else 'with'} cluster=, and must go on so")
    if saved["program"] != call["program"]:
        raise refusal(folder, "it is of a different program, or of one with other constants or shapes")
    for i, array in enumerate(inputs):
        if saved["inputs"][i] != call["inputs"][i]:
            name = array.name if isinstance(array, Source) and array.path else repr(graph.inputs[i])
            raise refusal(folder, f"its input {i} ({name}) has changed, or is another")
    return call


def was_published(journal: Journal, path: Any, positions: Sequence[int]) -> bool:
    """Whether ``path`` holds just these results, since the saved run was killed after putting them there."""
    if not (journal.saved and journal.saved["is_finished"]):
        return False
    try:
        found = sorted(map(fingerprints.of_contents, open_arrays(path).values()))
    except StorageError:
        return False
    shelf, stages = Shelf(journal, [], 0), [journal.saved["stages"].get(str(i)) for i in positions]
    return all(stages) and found == sorted(fingerprints.of_contents(shelf.get(stage)) for stage in stages)
