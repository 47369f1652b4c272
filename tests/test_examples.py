"""The examples that start from scientists' files, on small ones."""

import anndata
import numpy as np
import pytest

import outsize as oz
from examples import sea_surface_trends, single_cell_pca

pytestmark = pytest.mark.slow


def test_the_map_shows_the_trend_that_was_put_in(tmp_path):
    with oz.memory_budget("2MiB"):
        trend = sea_surface_trends.trends(sea_surface_trends.write_years(tmp_path, 12, 12), "sst")
    assert 0 < trend.isnull().sum() < trend.size / 4
    assert abs(trend - 0.5 * trend.lat / 90).max() < 0.07


@pytest.mark.filterwarnings("ignore")
def test_the_components_are_those_of_a_dense_svd(tmp_path):
    path = single_cell_pca.write_cells(tmp_path / "cells.h5ad", 8000, 600)
    scores, variances = oz.jit(single_cell_pca.components, budget="4MiB", static_argnums=1)(
        oz.open(path, "X"), 4
    )
    dense = np.log1p(anndata.read_h5ad(path).X.toarray())
    left, singular, _ = np.linalg.svd(dense - dense.mean(0), full_matrices=False)
    np.testing.assert_allclose(variances, singular[:4] ** 2 / 7999, rtol=1e-3)
    np.testing.assert_allclose(np.abs(scores), np.abs(left[:, :4] * singular[:4]), atol=0.01)
