"""Valid nodes with huge steps, huge numbers or empty tensors end at once, with the right result."""

import numpy as np
import pytest

from graphrun.compiler.lowering.emitter import Emitter
from graphrun.errors import LimitError
from tests.compiler.support import check, models, node

pytestmark = pytest.mark.usefixtures("guard_pages")

HUGE, INT64_MAX = 1 << 40, (1 << 63) - 1


def ramp(*shape, dtype=np.float32):
    return np.arange(np.prod(shape)).astype(dtype).reshape(shape)


def int64s(**numbers):
    return {name: np.array(number, np.int64) for name, number in numbers.items()}


@pytest.mark.parametrize("dilation", [1 << 27, 1 << 62, INT64_MAX])
@pytest.mark.parametrize("shape", [(2, 3, 5, 20), (2, 9, 50, 4)], ids=["lines", "channels"])
@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_a_pool_of_width_1_takes_any_dilation(op, shape, dilation):
    check([node(op, "x", kernel_shape=[2, 1], dilations=[1, dilation])], {"x": -ramp(*shape)})


@pytest.mark.parametrize("dilation", [3, 7, 1 << 27])
def test_a_depthwise_dilation_may_exceed_the_width(dilation):
    taps = 3 if dilation < 8 else 1
    conv = node("Conv", "x w", group=9, dilations=[1, dilation], auto_pad="SAME_UPPER")
    assert "numpy" not in check([conv], {"x": ramp(2, 9, 50, 4)}, {"w": ramp(9, 1, 3, taps)})


@pytest.mark.parametrize(
    ("start", "limit", "delta"),
    [
        (17 * 10**17, 17 * 10**17 + 9, 2),  # Nanoseconds since 1970.
        (1 << 62, 9, 2),
        (-3, 9, 1 << 62),
        (-3, 9, INT64_MAX),
        (9, -3, ~INT64_MAX),
    ],
)
def test_a_range_takes_any_int64(start, limit, delta):
    check([node("Range", "start limit delta")], int64s(start=start, limit=limit, delta=delta))


def test_a_number_that_fits_no_register_is_a_clear_error():
    with pytest.raises(LimitError, match="64 bits"):
        Emitter().size(INT64_MAX + 1)


@pytest.mark.parametrize(
    ("single", "shape", "constants"),
    [
        (node("Unique", "x", axis=0), (0, HUGE), {}),
        (node("Unique", "x", axis=1), (0, 3), {}),
        (node("MatMul", "x w"), (HUGE, 1, 0, 2), {"w": ramp(1, 2, 3)}),
        (node("ConvTranspose", "x w"), (HUGE, 2, 0), {"w": ramp(2, 3, 1)}),
    ],
    ids=lambda item: getattr(item, "op", ""),
)
def test_no_time_goes_into_the_other_axes_of_an_empty_tensor(single, shape, constants):
    check([single], {"x": np.zeros(shape, np.float32)}, constants)


def test_col2im_of_no_windows_visits_no_taps():
    sizes = int64s(image=[0, 0], block=[1 << 20, 1 << 20])
    compiled, _ = models([node("Col2Im", "x image block")], ["x"], sizes)
    assert compiled.run({"x": np.zeros((1, HUGE, 0), np.float32)})["y"].shape == (1, 1, 0, 0)


@pytest.mark.parametrize("shape", [(0, 7), (5, 0), (0, 5, 7)])
@pytest.mark.parametrize("product", ["MatMulInteger a b", "QLinearMatMul a s z b s z s z"])
def test_an_integer_product_takes_empty_weights(product, shape):
    constants = {"b": ramp(*shape, dtype=np.uint8), "s": np.float32(0.5), "z": np.uint8(3)}
    check([node(*product.split(" ", 1))], {"a": ramp(3, shape[-2], dtype=np.uint8)}, constants)
