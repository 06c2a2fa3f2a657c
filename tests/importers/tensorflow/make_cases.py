"""Make cases.tar.xz: small graphs, and what TensorFlow computes with them. CI does not run this.

    pip install tensorflow-cpu
    python -m tests.importers.tensorflow.make_cases

Given a path, it writes the Keras models that are too large to keep there instead. Check those with
`python -m tests.importers.tensorflow.test_cases PATH`.
"""

import re
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from tensorflow.python.framework.meta_graph import strip_graph_default_valued_attrs

from tests.importers.stored import Case, write_cases
from tests.importers.tensorflow.cases import control, keras_models, ops, signals, state, v1

# The free sizes, in the first sample and in the second.
SIZES = ({"n": 2, "h": 7, "w": 10, "t": 5}, {"n": 3, "h": 8, "w": 7, "t": 6})
DTYPES = {"f": np.float32, "d": np.float64, "i": np.int32, "l": np.int64, "b": np.bool_, "s": str}
WORDS = np.array(["red", "grün", "blue", "none of these"])
TOLERANCE = {"rtol": 1e-4, "atol": 2e-5}


def spec(text, sizes=None, name=None):
    """Without `sizes`, the letters stay free."""
    kind, _, dims = text.partition(":")
    shape = [int(d) if d.isdigit() else (sizes or {}).get(d) for d in dims.split(",") if d]
    return tf.TensorSpec(shape, tf.string if kind == "s" else DTYPES[kind], name)


def draw(texts, sizes, seed):
    """A scalar bool takes turns, so that the samples reach both sides of a condition."""
    rng = np.random.default_rng(seed)
    for text in texts.split():
        shape = spec(text, sizes).shape.as_list()
        values = rng.normal(size=shape) if text[0] in "fd" else rng.integers(0, 4, shape)
        if text[0] == "b":
            values = values > 1 if shape else seed % 2 == 0
        yield np.asarray(WORDS[values] if text[0] == "s" else values, DTYPES[text[0]])


@contextmanager
def control_flow_of_version_1(is_wanted):
    if is_wanted:
        v1.disable_control_flow_v2()
    yield
    v1.enable_control_flow_v2()


def graph_case(name, texts, function, *, fixed=False, switches=False, calls=0):
    """A frozen graph, as a session runs it. With `calls`, it has state and is run that often."""
    with control_flow_of_version_1(switches), tf.Graph().as_default() as graph:
        specs = [spec(text, fixed and SIZES[0]) for text in texts.split()]
        inputs = [v1.placeholder(s.dtype, s.shape, f"x{at}") for at, s in enumerate(specs)]
        outputs = [tf.identity(y).name for y in tf.nest.flatten(function(*inputs))]
        setup = [v1.global_variables_initializer(), v1.tables_initializer()]
    definition = graph.as_graph_def()
    read = {value.partition(":")[0] for node in definition.node for value in node.input}
    config = v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    samples = []
    with v1.Session(graph=graph, config=config) as session:
        session.run(setup)
        for at in range(calls or (1 if fixed else 2)):
            values = draw(texts, SIZES[0 if fixed else at % 2], at)
            feeds = {x.name: v for x, v in zip(inputs, values, strict=True) if x.op.name in read}
            samples.append((feeds, dict(zip(outputs, session.run(outputs, feeds), strict=True))))
    load = {} if calls else {"outputs": outputs}
    meta = v1.MetaGraphDef(graph_def=definition)
    strip_graph_default_valued_attrs(meta)  # So that the importer's own defaults are checked.
    for node in meta.graph_def.node:  # An op that TensorFlow.js spells differently.
        node.op = node.name[3:] if re.fullmatch(r"as_\w+", node.name) else node.op
    model = meta.graph_def.SerializeToString()
    return Case(name, model, samples, load, stateful=bool(calls), **TOLERANCE)


def frozen_function_case(name, texts, function):
    """As TensorFlow 2 freezes a function, which turns its control flow into Switch and Merge."""
    specs = [spec(text, name=f"x{at}") for at, text in enumerate(texts.split())]
    concrete = tf.function(function, autograph=False).get_concrete_function(*specs)
    frozen = convert_variables_to_constants_v2(concrete)
    outputs, samples = [y.name for y in frozen.outputs], []
    for at, sizes in enumerate(SIZES):
        feeds = dict(zip((x.name for x in frozen.inputs), draw(texts, sizes, at), strict=True))
        results = tf.nest.flatten(concrete(*map(tf.constant, feeds.values())))
        samples.append((feeds, dict(zip(outputs, results, strict=True))))
    model = frozen.graph.as_graph_def().SerializeToString()
    return Case(name, model, samples, {"outputs": outputs}, **TOLERANCE)


def saved_case(name, texts, save, calls=2):
    """`save` writes a SavedModel to a folder. TensorFlow loads it again, and calls it in turn."""
    with tempfile.TemporaryDirectory() as scratch:
        save(folder := Path(scratch, "model"))
        paths = [*folder.glob("saved_model.pb"), *folder.glob("*/*")]
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        loaded = tf.saved_model.load(str(folder))
        serve, samples = loaded.signatures["serving_default"], []
        for at in range(calls):
            keys = sorted(serve.structured_input_signature[1])
            feeds = dict(zip(keys, draw(texts, SIZES[at % 2], at), strict=True))
            results = serve(**{key: tf.constant(x) for key, x in feeds.items()})
            samples.append((feeds, {key: y.numpy() for key, y in results.items()}))
    return Case(name, files, samples, stateful=True, **TOLERANCE)


def module_case(name, texts, build):
    """`build` gets a tf.Module to hold its state and a scratch folder, and gives a function."""

    def save(folder):
        function = tf.function(build(module := tf.Module(), folder.parent))
        specs = [spec(text, name=f"x{at}") for at, text in enumerate(texts.split())]
        tf.saved_model.save(module, str(folder), function.get_concrete_function(*specs))

    return saved_case(name, texts, save, calls=3)


def session_case(name, texts, build):
    """A SavedModel of TensorFlow 1. `build` gets a scratch folder and the inputs."""

    def save(folder):
        with tf.Graph().as_default(), v1.Session() as session:
            specs = enumerate(map(spec, texts.split()))
            inputs = {f"x{at}": v1.placeholder(s.dtype, s.shape) for at, s in specs}
            outputs = {"y": build(folder.parent, *inputs.values())}
            session.run(v1.global_variables_initializer())
            v1.saved_model.simple_save(
                session, str(folder), inputs, outputs, v1.tables_initializer()
            )

    return saved_case(name, texts, save)


def keras_case(name, text, layers):
    def save(folder):
        keras.utils.set_random_seed(0)
        x = y = keras.Input(batch_shape=spec(text).shape, dtype=spec(text).dtype.name)
        for layer in layers():
            y = layer(y)
        network, rng = keras.Model(x, y), np.random.default_rng(0)
        for weight in network.weights:  # So that no bias is 0, and no scale 1.
            if len(weight.shape) == 1 and "float" in str(weight.dtype):
                weight.assign(weight + rng.uniform(0.02, 0.2, weight.shape))
        network.export(str(folder), verbose=False)

    return saved_case(f"keras {name}", text, save)


def stored_cases():
    for name, model in (ops.OPS | signals.SIGNALS).items():
        yield graph_case(name, *model)
    for name, model in (ops.OPS | signals.SIGNALS).items():
        if name in (*ops.DEPEND_ON_SIZES, *signals.DEPEND_ON_SIZES):
            yield graph_case(f"{name}, fixed sizes", *model, fixed=True)
    for name, model in (control.CONTROL_FLOW | control.ONLY_FUNCTIONAL).items():
        yield graph_case(name, *model)
    for name, model in (control.CONTROL_FLOW | control.ONLY_SWITCHES).items():
        yield graph_case(f"{name}, version 1", *model, switches=True)
    for name in control.FROZEN:
        yield frozen_function_case(f"{name}, frozen", *control.CONTROL_FLOW[name])
    for name, model in state.GRAPHS.items():
        yield graph_case(name, *model, switches=True, calls=3)
    yield from (module_case(name, *model) for name, model in state.MODULES.items())
    yield from (session_case(name, *model) for name, model in state.SESSIONS.items())
    yield from (keras_case(name, *keras_models.LAYERS[name]) for name in keras_models.STORED)


def large_cases():
    return (keras_case(name, *model) for name, model in keras_models.LAYERS.items())


if __name__ == "__main__":
    if sys.argv[1:]:
        write_cases(sys.argv[1], large_cases())
    else:
        write_cases(Path(__file__).with_name("cases.tar.xz"), list(stored_cases()))
