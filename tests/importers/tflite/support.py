"""Short ways to write a case. `MODELS` has the subgraphs of each, by name."""

import numpy as np

from tests.importers.tflite.files import Op, Tensor, constant, fed, model_of

RNG = np.random.default_rng(0)
MODELS = {}
# For each model, the keywords of `run_in_litert`.
SETTINGS = {}
SAME, VALID = 0, 1
RELU, RELU_N1_TO_1, RELU6, TANH = 1, 2, 3, 4


def numbers(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def x(*shape, **fields):
    return fed(numbers(*shape) * 2, **fields)


def positive(*shape):
    return fed(np.abs(numbers(*shape)) + 0.1)


def flags(*shape):
    return fed(numbers(*shape) > 0)


def integers(*shape):
    return fed(RNG.choice([-7, -3, -2, 1, 2, 5], shape))


def codes(*shape, dtype="int8", make=fed, **fields):
    limits = np.iinfo(dtype)
    return make(RNG.integers(limits.min + 1, limits.max, shape), dtype, **fields)


def op(name, /, *inputs, to="float32", kind="", custom_options=b"", **options):
    """`to` has a dtype or a Tensor for each output. An input that is no Tensor is a constant."""
    inputs = [x if x is None or isinstance(x, Tensor) else constant(x) for x in inputs]
    listed = to if isinstance(to, list) else [to]
    outputs = [y if isinstance(y, Tensor) else Tensor(y) for y in listed]
    return Op(name, inputs, outputs, kind, options, custom_options)


def add(name, *subgraphs, **settings):
    count = sum(key.rpartition("-")[0] == name for key in MODELS)
    MODELS[f"{name}-{count}"], SETTINGS[f"{name}-{count}"] = subgraphs, settings


def case(name, *inputs, steps=0, xnnpack=False, **options):
    add(name, model_of(op(name, *inputs, **options)), steps=steps, xnnpack=xnnpack)


def chain(name, first, *following, **settings):
    """Each of `following` makes an op from the value before."""
    ops = [first]
    for step in following:
        ops.append(step(ops[-1].outputs[0]))
    add(name, model_of(*ops), **settings)
