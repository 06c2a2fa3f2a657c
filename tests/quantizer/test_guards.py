"""float16 keeps a model's floors and masks, although the inputs that it was given reach none."""

import numpy as np
import pytest

import graphrun
from tests.quantizer.models import model_of, noise, stored_dtypes

NUMBERS = {"zero": 0, "one": 1, "tiny": 1e-9, "almost": 1 - 1e-7, "hundred": 100, "low": -1e9}
# `keep` is all ones when it is quantized, and all zeros later. So `k` is zeros later.
START = "h = MatMul(x, w) k = Mul(h, keep) sum = ReduceSum(k, axis) count = ReduceSum(keep, axis)"
SQUARES = "p = Mul(k, k) v = ReduceSum(p, axis)"
FLOORS = {
    "Max": "d = Max(count, tiny) y = Div(sum, d)",
    "Clip": "d = Clip(count, tiny) y = Div(sum, d)",
    "Add": f"{SQUARES} e = Add(v, tiny) d = Sqrt(e) y = Div(k, d)",
    "Reciprocal": f"{SQUARES} e = Add(v, tiny) d = Reciprocal(e) y = Mul(k, d)",
    "Log": f"{SQUARES} e = Max(v, tiny) y = Log(e)",
    "Expand": "n = Abs(k) s = Shape(n) f = Expand(tiny, s) d = Max(n, f) y = Log(d)",
    "near one": "n = Abs(k) m = Neg(n) e = Exp(m) c = Min(e, almost) d = Sub(one, c) y = Log(d)",
}
HIDDEN = "off = Sub(one, keep) is = Cast<to=9>(off)"
MASKS = {
    "Mul": f"{HIDDEN} mask = Mul(off, low)",
    "ConstantOfShape": f"""{HIDDEN} s = Shape(keep) f = ConstantOfShape<value=float[1] {{-1e9}}>(s)
        mask = Where(is, f, zero)""",
    "integer": f"""{HIDDEN} i = Cast<to=7>(off) big = Constant<value=int64 {{-1000000}}>()
        j = Mul(i, big) mask = Cast<to=1>(j)""",
    "Div": "off = Sub(keep, one) mask = Div(off, tiny)",
    "If": f"""{HIDDEN} all = ReduceMax<keepdims=0>(off) any = Cast<to=9>(all) mask = If(any) <
        then_branch = t () => (float[2, 6, 1] a) {{ a = Mul(off, low) }},
        else_branch = e () => (float[2, 6, 1] b) {{ b = Neg(off) }}>""",
}
ATTENTION = "m = Add(h, mask) y = Softmax<axis=1>(m)"
POOLING = "m = Add(h, mask) top = ReduceMax<axes=[1]>(m) y = Sub(m, top)"
BODIES = {
    **FLOORS,
    **{f"{name} before Softmax": f"{mask} {ATTENTION}" for name, mask in MASKS.items()},
    **{f"{name} before ReduceMax": f"{mask} {POOLING}" for name, mask in MASKS.items()},
    "ordinary numbers": f"""{HIDDEN} a = Mul(off, hundred) b = Mul(a, a) c = Mul(b, a)
        mask = Neg(c) {ATTENTION}""",
}


def quantized(body, feeds):
    text = f"g (float[2, 6, 64] x, float[2, 6, 1] keep) => (float[2, a, 64] y) {{ {body} }}"
    numbers = {name: np.float32(value) for name, value in NUMBERS.items()}
    source = graphrun.load(model_of(text, w=(64, 64), axis=np.array([1]), **numbers))
    half = graphrun.quantize(source, feeds, to="float16", max_error=0.02)
    assert stored_dtypes(half) == {"w": "float16"}
    return source, half


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_a_guard_that_the_inputs_never_reached_still_works(body):
    usual = {"x": noise(2, 6, 64), "keep": np.ones((2, 6, 1), np.float32)}
    later = usual | {"keep": usual["keep"] * 0}
    source, half = quantized(f"{START} {body}", usual)
    expected = source.run(later)["y"]
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(half.run(later)["y"], expected, atol=0.07)


def test_a_mask_that_is_an_input_stays_in_float32():
    usual = {"x": noise(2, 6, 64), "keep": np.zeros((2, 6, 1), np.float32)}
    later = usual | {"keep": usual["keep"] - 1e9}
    source, half = quantized("h = MatMul(x, w) m = Add(h, keep) y = Softmax(m)", usual)
    np.testing.assert_allclose(half.run(later)["y"], source.run(later)["y"], atol=1e-3)


def test_what_follows_a_guard_is_in_float16_again():
    usual = {"x": noise(2, 6, 64), "keep": np.ones((2, 6, 1), np.float32)}
    body = f"{START} {FLOORS['Add'].replace('y =', 'n =')} r = Relu(n) y = Tanh(r)"
    values = quantized(body, usual)[1].run(usual, ["v", "r"])
    assert (values["v"].dtype, values["r"].dtype) == (np.float32, np.float16)
