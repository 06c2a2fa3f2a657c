"""Save the models of `models.py` with Keras, and store them with Keras's outputs.

    pip install tensorflow-cpu==2.22.1 keras==3.16.0 tf_keras==2.22.0
    python -m tests.importers.keras.make_cases 3
    python -m tests.importers.keras.make_cases 2
    pip install keras==3.15.0
    python -m tests.importers.keras.make_cases 3

The number is the major version of Keras. Given a path as well, it writes models of
`keras.applications` there instead, which are too large to keep. Check those with
`python -m tests.importers.keras.test_cases PATH`.
"""

import importlib
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import tensorflow as tf

from tests.importers.keras import models
from tests.importers.stored import Case, write_cases

VERSION = int(sys.argv[1])
keras = importlib.import_module("keras" if VERSION == 3 else "tf_keras")
RELEASE = keras.__version__.rpartition(".")[0]
IS_OLDER = VERSION == 3 and int(RELEASE.partition(".")[2]) < 16
APPLICATIONS = "MobileNetV3Small EfficientNetB0 ResNet50 ConvNeXtTiny"
# Few enough that a test can import a case again for each of its layers.
BRANCHES_PER_CASE = 4


def new_input(number, spec):
    kind, _, sizes = spec.partition(":")
    shape = [None if size in "nt" else int(size) for size in sizes.split(",")]
    dtype = {"i": "int32", "u": "uint8", "d": "float64"}.get(kind, "float32")
    return keras.Input(shape[1:], batch_size=shape[0], dtype=dtype, name=f"x{number}")


def sample(spec, free, rng):
    """Draw an input. The kinds `i` and `m` have zeros at the start, middle and end of a row."""
    kind, _, sizes = spec.partition(":")
    shape = [free.get(size) or int(size) for size in sizes.split(",")]
    if kind in "iu":
        x = rng.integers(1, 6, shape).astype(np.int32 if kind == "i" else np.uint8)
    else:
        x = (rng.normal(size=shape) * 2).astype(np.float64 if kind == "d" else np.float32)
    if kind in "im":
        x[0, :2] = x[1, -2:] = x[-1, rng.integers(1, 4)] = 0
    return x


def randomize(model, rng):
    for weight in model.weights:
        shape = tuple(weight.shape)
        if "variance" in weight.name:
            weight.assign(rng.uniform(0.5, 2, shape))
        elif "float" in str(weight.dtype):
            # On a coarse grid, so that the archive is small.
            weight.assign(rng.integers(-8, 9, shape) / 16 + 1 / 32)


def output_names(model):
    """Name the outputs as docs/keras.md says."""
    if isinstance(model, keras.Sequential):
        return [model.layers[-1].name]
    links = [tuple(x._keras_history) for x in model.outputs]
    counts = Counter(layer for layer, _, _ in links)
    return [x.name + (f":{at}" if at and counts[x] > 1 else "") for x, _, at in links]


def stored(name, model, specs, suffix, randomizes=True):
    rng = np.random.default_rng(0)
    if randomizes:
        randomize(model, rng)
    with tempfile.TemporaryDirectory() as folder:
        try:
            model.save(path := Path(folder, f"model{suffix}").as_posix())
        except TypeError:  # Keras 3 cannot write some calls to an .h5 file.
            suffix = ".keras"
            model.save(path := Path(folder, "model.keras").as_posix())
        data = Path(path).read_bytes()
    for layer in model._flatten_layers():
        layer.finalize_state() if isinstance(layer, keras.layers.Normalization) else None
    samples, names = [], [x._keras_history[0].name for x in model.inputs]
    for free in ({"n": 3, "t": 6}, {"n": 2, "t": 9}):
        inputs = [sample(spec, free, rng) for spec in specs]
        given = [tf.constant(x) for x in inputs]
        outputs = tf.nest.flatten(model(given if given[1:] else given[0], training=False))
        expected = zip(output_names(model), map(np.asarray, outputs), strict=True)
        samples.append((dict(zip(names, inputs, strict=True)), dict(expected)))
    tolerance = 1e-2 if "float16" in name else 1e-4
    title = f"keras {RELEASE} {name}{suffix}"
    return Case(title, data, samples, stateful="stateful" in name, rtol=tolerance, atol=tolerance)


def suffixes(title):
    """List the formats that can hold a model. For an older Keras 3, only masks are of interest."""
    if IS_OLDER and "mask" not in title:
        return []
    lacks_h5 = title.startswith("lookups") or (VERSION == 3 and title.startswith("ops"))
    return [".keras"] if lacks_h5 else [".keras", ".h5"]


def small_cases():
    turn = 0
    for title, specs, branches in models.branches(keras, tf, VERSION):
        for start in range(0, len(branches), BRANCHES_PER_CASE) if suffixes(title) else ():
            inputs = [new_input(*item) for item in enumerate(specs.split())]
            outputs = [build(*inputs) for build in branches[start : start + BRANCHES_PER_CASE]]
            # Keras refuses an input that no output needs.
            unused = [keras.layers.Identity()(x) for x in inputs if len(inputs) > 1]
            model = keras.Model(inputs, tf.nest.flatten([outputs, unused]))
            turn += 1
            formats = suffixes(title)
            yield stored(f"{title} {start}", model, specs.split(), formats[turn % len(formats)])
    for title, specs, build in models.whole_models(keras, VERSION):
        for suffix in suffixes(title):
            model = build(*(new_input(*item) for item in enumerate(specs.split())))
            yield stored(title, model, specs.split(), suffix)


def applications():
    for turn, name in enumerate(APPLICATIONS.split()):
        build = getattr(keras.applications, name)
        model = build(weights=None, input_shape=(72, 72, 3), include_top=False)
        # With the statistics of a batch, values keep their scale through all the layers.
        for layer in model.layers:
            if isinstance(layer, keras.layers.BatchNormalization):
                layer.momentum = 0.0
            elif type(layer).__name__ == "LayerScale":
                layer.gamma.assign(layer.gamma + 0.5)
        model(sample("f:8,72,72,3", {}, np.random.default_rng(1)), training=True)
        case = stored(name, model, ["f:n,72,72,3"], ".h5" if turn % 2 else ".keras", False)
        case.rtol = case.atol = 1e-2
        yield case


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    if sys.argv[2:]:
        write_cases(sys.argv[2], applications())
    else:
        write_cases(Path(__file__).with_name(f"keras_{RELEASE}.tar.xz"), small_cases())
