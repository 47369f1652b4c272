"""Run benchmarks, and write their figures into docs/performance.md. Nothing else should be running."""

import argparse
import functools
import re

import jax

from benchmarks import (
    cluster,
    compressed,
    disk,
    experts,
    gpu,
    harness,
    matmul,
    overheads,
    race,
    remote,
    sharing,
    workloads,
)  # fmt: skip

PAGE = harness.DOCS / "performance.md"
BENCHMARKS = [
    race.race, race.shapes, experts.experts, disk.cold, disk.narrow, disk.scaling,
    matmul.matmul, compressed.compressed, remote.remote, cluster.cluster, sharing.sharing, sharing.model,
    overheads.overheads,
]  # fmt: skip


def publish(name, text):
    print(f"\n{name}\n{text}", flush=True)
    section = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    PAGE.write_text(section.sub(lambda match: f"{match[1]}\n{text}\n\n{match[2]}", PAGE.read_text()))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="by default, all that can run here")
    parser.add_argument("--suite", help="a module of programs, as benchmarks/workloads.py describes")
    options = parser.parse_args()
    available = {benchmark.__name__: benchmark for benchmark in BENCHMARKS}
    if options.suite:
        available["workloads"] = functools.partial(workloads.workloads, options.suite)
    if jax.default_backend() != "cpu":
        available["gpu"] = gpu.gpu
    if unknown := set(options.names) - set(available):
        parser.error(f"cannot run {', '.join(unknown)}; choose from {', '.join(available)}")
    for name in options.names or available:
        publish(name, available[name]())


if __name__ == "__main__":
    main()
