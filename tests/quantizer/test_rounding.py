import numpy as np
import pytest

from graphrun.ir import Node
from graphrun.quantizer.activations import Activations, multiplied_rows
from graphrun.quantizer.formats import Format, quantize_blocks, quantize_rows, to_float16
from tests.quantizer.models import noise


@pytest.mark.parametrize("columns", [256, 700])
@pytest.mark.parametrize("shared", [np.ones((400, 1)), noise(400, 3, seed=3)])
def test_errors_cancel_along_what_other_activations_share(shared, columns):
    """They have a mean, or vary together in three directions."""
    common = shared @ noise(shared.shape[1], columns, seed=4) * 2
    weight, (seen, unseen) = noise(32, columns), np.split(noise(400, columns, seed=2) + common, 2)

    def error(activations):
        quantized = quantize_rows(weight, activations)
        return np.linalg.norm(unseen @ (quantized.values * quantized.scales - weight).T)

    assert error(Activations.of(seen)) < 0.6 * error(None)


@pytest.mark.parametrize("columns", [64, 70])
def test_blocks_spare_the_columns_that_matter(columns):
    weight, loud = noise(200, columns), np.arange(columns) % 16 == 0

    def error(activations):
        quantized = quantize_blocks(weight, activations, Format("int4", 4, 32))
        restored = (quantized.values.astype(float) - quantized.zero_points) * quantized.scales
        return (restored.reshape(200, -1)[:, :columns] - weight)[:, loud].std()

    assert error(Activations.of(noise(4000, columns) * (1 + 10 * loud))) < 0.7 * error(None) < 0.07


def test_a_convolutions_rows_are_what_it_multiplies_its_kernels_with():
    x, kernel = noise(2, 3, 7, 6), noise(1, 3, 2, 3, seed=2)
    conv = Node("Conv", ("x", "w"), ("y",), {"dilations": (2, 1)})
    products = multiplied_rows(conv, x, kernel) @ kernel.ravel()
    windows = (x[n, :, i : i + 3 : 2, j : j + 3] for n, i, j in np.ndindex(2, 5, 4))
    expected = [(window * kernel).sum() for window in windows]
    np.testing.assert_allclose(np.sort(products), np.sort(expected), atol=1e-5)


def test_nothing_overflows_or_vanishes_in_float16():
    values = np.array([0, 1e-12, -1e9, -np.inf, 0.5], np.float32)
    assert to_float16(values).tolist() == [0, 2.0**-24, -65504, -np.inf, 0.5]
