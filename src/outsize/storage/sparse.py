"""Where a file keeps a sparse matrix as a group of plain arrays."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from outsize.storage import cf
from outsize.storage.contents import SPARSE


def described(formats: Mapping[str, tuple[str, Any]]) -> dict[str, str]:
    """Return the metadata for some groups, given the format that each names and its shape."""
    known = {
        group: [kind.partition("_")[0], np.ravel(shape).tolist()]
        for group, (kind, shape) in formats.items()
        if kind.partition("_")[0] in ("csr", "csc", "coo") and np.size(shape) == 2
    }
    return {SPARSE: json.dumps(known)} if known else {}


def in_anndata(keys: Iterable[str | None], attributes: Callable[[str], Mapping[str, Any]]) -> dict[str, str]:
    """Return the metadata for the matrices of AnnData, in HDF5 or in Zarr, old or new."""
    groups = {key.removesuffix("/indptr") for key in keys if key and key.endswith("/indptr")}
    found = {group: attributes(group) for group in groups}
    return described(
        {
            group: (
                cf.text(own.get("encoding-type", own.get("h5sparse_format"))),
                own.get("shape", own.get("h5sparse_shape")),
            )
            for group, own in found.items()
        }
    )
