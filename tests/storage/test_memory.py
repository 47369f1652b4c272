"""Reads and writes hold no more resident memory than their layout declares."""

import json

import pytest

from tests.storage.helpers import run_python

pytestmark = pytest.mark.linux_only("glibc and /proc")

MEASURE = """
    import ctypes, json, re, sys
    import h5py, numpy as np, zarr
    from outsize.storage import MemorySource, Output, Scratch, open_source

    def status(field):
        with open("/proc/self/status") as stream:
            return 1024 * int(re.search(field + r":\\s*(\\d+)", stream.read())[1])

    def growth(work):
        ctypes.CDLL(None).malloc_trim(0)
        with open("/proc/self/clear_refs", "w") as stream:
            stream.write("5")  # resets the peak
        before = status("VmRSS")
        work()
        return status("VmHWM") - before

    ctypes.CDLL(None).mallopt(-3, 2**17)  # M_MMAP_THRESHOLD: what is freed is returned, not kept for reuse
    folder, results = sys.argv[1], {}
    values = np.random.default_rng(0).integers(0, 4, (2**17, 32)).astype("f4")
    np.save(f"{folder}/c.npy", values)
    np.save(f"{folder}/f.npy", np.asfortranarray(values))
    np.savez_compressed(f"{folder}/x.npz", x=values * 0)
    zarr.create_array(f"{folder}/x.zarr", data=values, chunks=(2**13, 32))
    with h5py.File(f"{folder}/x.h5", "w") as file:
        dataset = file.create_dataset("x", data=values, chunks=(2**13, 32), compression=1, shuffle=True)
        dataset.attrs["scale_factor"] = np.float32(2)
    band, rows = np.ones((len(values), 30), "f4"), np.arange(0, len(values), 2)

    sources = {name: open_source(f"{folder}/{name}") for name in ("c.npy", "f.npy", "x.zarr")}
    sources |= {name: open_source(f"{folder}/{name}", "x") for name in ("x.npz", "x.h5")}
    sources["memmap"] = MemorySource(np.load(f"{folder}/c.npy", mmap_mode="r"), "x")
    for name, source in sources.items():
        source.read((0, 0), band[:9])  # loads the libraries' code
        results[f"read {name}"] = growth(lambda: source.read((0, 1), band)) - source.layout.workspace
        results[f"take {name}"] = growth(lambda: source.take(rows, (1,), band[::2])) - source.layout.workspace

    outputs = {name: Output(f"{folder}/{name}", values) for name in ("out.npy", "out.zarr")}
    sinks = {name: output.sinks[0] for name, output in outputs.items()}
    sinks["blocks"] = Scratch(folder).create(values.shape, "f4", (2**16, 16))
    for name, sink in sinks.items():
        sink.write((0, 0), band[:9])
        results[f"write {name}"] = growth(lambda: sink.write((0, 1), band)) - sink.layout.workspace

    for name in ("c.npy", "memmap"):
        before = status("VmRSS")
        loan = sources[name].lend((0, 0), values.shape)
        assert status("VmRSS") - before > values.nbytes / 2
        loan.release()
        results[f"release {name}"] = status("VmRSS") - before
    print(json.dumps(results))
"""


@pytest.mark.slow
def test_memory_beyond_the_declared_workspace(tmp_path):
    excess = json.loads(run_python(MEASURE, tmp_path))
    assert len(excess) == 17
    # The arrays have 16 MiB. The allowance is for the allocator, and for the kernel's approximate count.
    assert {case: extra for case, extra in excess.items() if extra > 2**20} == {}
