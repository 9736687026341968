import numpy as np
import pytest

from answerme_jax.model.product_fusion import compute_spatial_moments


@pytest.mark.parametrize("grid_size", [4, 8, 12])
def test_compute_spatial_moments_gives_area_and_centroid_at_any_grid_size(grid_size):
    feature_map = np.zeros((1, grid_size, grid_size, 2), np.float32)
    feature_map[0, : grid_size // 2, -grid_size // 4 :, 0] = 1  # At the top right.
    feature_map[..., 1] = 3
    mean, x_moment, y_moment = compute_spatial_moments(feature_map).reshape(3, 2)
    np.testing.assert_allclose(mean, [1 / 8, 3], atol=1e-5)
    np.testing.assert_allclose(x_moment / mean, [0.75, 0], atol=1e-5)
    np.testing.assert_allclose(y_moment / mean, [-0.5, 0], atol=1e-5)
