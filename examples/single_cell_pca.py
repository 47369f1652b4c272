"""From the sparse counts of an .h5ad file to the principal components of its cells.

    python examples/single_cell_pca.py             # on generated counts
    python examples/single_cell_pca.py cells.h5ad  # on yours, whose X is a CSR matrix

Needs the extras hdf5 and examples. The matrix is never loaded, and never made dense.
"""

import argparse
import tempfile
from pathlib import Path

import anndata
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import scipy.sparse
from jax.experimental import sparse

import outsize as oz


def write_cells(path: Path, cells: int, genes: int) -> Path:
    """Write counts for five types of cell, each with genes of its own."""
    rng = np.random.default_rng(0)
    rates = 0.05 + 2.0 * (rng.random((5, genes)) < 0.03)
    batches = np.array_split(rng.integers(0, 5, cells), max(cells // 2000, 1))
    counts = scipy.sparse.vstack(
        [scipy.sparse.csr_matrix(rng.poisson(rates[b]), dtype="f4") for b in batches]
    )
    anndata.AnnData(counts).write_h5ad(path)
    return path


def components(counts: sparse.BCSR, count: int, rounds: int = 6) -> tuple[jax.Array, jax.Array]:
    """Return the cells' scores and each component's variance, for log(1 + counts), by subspace iteration."""
    cells, genes = counts.shape
    x = sparse.BCSR((jnp.log1p(counts.data), counts.indices, counts.indptr), shape=counts.shape).to_bcoo()
    mean = x.T @ jnp.full(cells, 1 / cells)

    def covariance_times(basis: jax.Array) -> jax.Array:
        return x.T @ (x @ basis - mean @ basis) / (cells - 1)  # centred without filling in the zeros

    basis = jax.random.normal(jax.random.key(0), (genes, count + 8))
    basis = jax.lax.fori_loop(0, rounds, lambda _, basis: jnp.linalg.qr(covariance_times(basis))[0], basis)
    variances, rotation = jnp.linalg.eigh(basis.T @ covariance_times(basis))
    axes = basis @ rotation[:, ::-1][:, :count]
    return x @ axes - mean @ axes, variances[::-1][:count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", nargs="?")
    parser.add_argument("--components", type=int, default=8)
    parser.add_argument("--budget", default="64MiB")
    parser.add_argument("--picture", default="cells.png")
    parser.add_argument("--cells", type=int, default=100_000, help="to generate")
    parser.add_argument("--genes", type=int, default=2000, help="to generate")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as folder:
        counts = oz.open(
            options.file or write_cells(Path(folder, "cells.h5ad"), options.cells, options.genes), "X"
        )
        analyse = oz.jit(components, budget=options.budget, static_argnums=1, out_spaces=("disk", "host"))
        scores, variances = analyse(counts, options.components)
    shown = scores.to_memmap()[:: max(len(scores) // 20_000, 1)]
    plt.scatter(shown[:, 0], shown[:, 1], s=1)
    plt.gca().set(xlabel="First component", ylabel="Second component")
    plt.savefig(options.picture)
    print(f"The variances are {np.round(variances, 2)}. See {options.picture}.")


if __name__ == "__main__":
    main()
