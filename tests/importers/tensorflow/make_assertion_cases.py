"""Make assertions.tar.xz: graphs that assert in many places, and which inputs TensorFlow refuses.

    pip install tensorflow-cpu
    python -m tests.importers.tensorflow.make_assertion_cases

A sample that TensorFlow refuses has no outputs. CI does not run this.
"""

import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from tests.importers.stored import Case, write_cases
from tests.importers.tensorflow.cases import v1
from tests.importers.tensorflow.make_cases import control_flow_of_version_1

SPECS = [tf.TensorSpec([None], tf.float32, "x"), tf.TensorSpec([], tf.int32, "n")]
# Each model asserts that some of the elements of `x` are positive, and `n` decides which.
SAMPLES = [
    (np.float32(x), np.int32(n))
    for x in ([1, 2, 3, 4], [-1, 2, 3, 4], [1, -2, 3, 4], [1, 2, -3, 4])
    for n in range(4)
]


def after(check, value):
    with tf.control_dependencies([check]):
        return tf.identity(value)


def positive(x, value):
    """`value`, after a `tf.Assert`, which TensorFlow puts in a branch of its own."""
    return after(tf.Assert(x > 0, ["not positive:", x]), value)


def loop(n, step, start):
    return tf.while_loop(lambda i, _: i < n, lambda i, y: (i + 1, step(i, y)), (0, start))[1]


def in_a_case(x, n):
    branches = [lambda: x, lambda: positive(x[0], x * 2), lambda: positive(x[1], x * 3)]
    return tf.switch_case(n, branches)


def in_a_condition(x, n):
    def step(i, y):
        return i + 1, y + x

    return tf.while_loop(lambda i, _: positive(x[i], i < n), step, (0, x))[1]


def in_a_branch_in_a_condition(x, n):
    def test(i):
        return tf.cond(i > 0, lambda: positive(x[i], i < n), lambda: i < n)

    def counted():
        return tf.nest.flatten(tf.while_loop(test, lambda i: [i + 1], [0]))[0]

    return x * tf.cast(tf.cond(n < 3, counted, lambda: n), x.dtype)


def in_a_loop_in_a_condition(x, n):
    def test(i, _):
        return loop(i, lambda j, count: positive(x[j], count + 1), 0) < n

    return tf.while_loop(test, lambda i, y: (i + 1, y + x), (0, x))[1]


def in_nested_loops(x, n):
    def inner(j, y):
        return tf.cond(j > 0, lambda: positive(x[j], y + 1), lambda: y * 2)

    return loop(n, lambda i, y: loop(i + 1, inner, y), x)


def several_in_a_loop(x, n):
    def step(i, y):
        y = after(tf.debugging.assert_less(i, 2), y)
        return after(tf.debugging.assert_positive(x[i]), y + x)

    return loop(n, step, x)


def always_false(x, n):
    def refused():
        return after(tf.raw_ops.Assert(condition=False, data=[n]), x)

    return tf.cond(n > 1, refused, lambda: -x)


MODELS = {
    "one after another": lambda x, n: positive(x[n], positive(x[0], x) * 2),
    "in a branch": lambda x, n: tf.cond(n > 1, lambda: positive(x[0], x * 2), lambda: -x),
    "in both branches": lambda x, n: tf.cond(
        n > 1, lambda: positive(x[0], x * 2), lambda: positive(x[1], -x)
    ),
    "in a branch that is only waited for": lambda x, n: after(
        tf.cond(n > 1, lambda: positive(x[0], n), lambda: n), x * 2
    ),
    "in a case": in_a_case,
    "in a loop": lambda x, n: loop(n, lambda i, y: positive(x[i], y + x), x),
    "in a loop that is only waited for": lambda x, n: after(
        loop(n, lambda i, y: positive(x[i], y), x), x * 2
    ),
    "in a loop in a branch": lambda x, n: tf.cond(
        n < 3, lambda: loop(n, lambda i, y: positive(x[i], y + x), x), lambda: x
    ),
    "in a map": lambda x, n: tf.map_fn(lambda item: positive(item, item * 2), x[: n + 1]),
    "in nested loops": in_nested_loops,
    "several in a loop": several_in_a_loop,
    "in a condition": in_a_condition,
    "in a condition that is only waited for": lambda x, n: after(in_a_condition(x, n), x * 2),
    "in a branch in a condition": in_a_branch_in_a_condition,
    "in a loop in a condition": in_a_loop_in_a_condition,
    "always false": always_false,
    "numerics": lambda x, n: loop(
        n, lambda i, y: after(tf.debugging.check_numerics(tf.sqrt(x[i]), ""), y + x), x
    ),
}


def samples(run, inputs, output):
    for values in SAMPLES:
        try:
            results = {output: np.asarray(run(*values))}
        except tf.errors.InvalidArgumentError:
            results = {}
        yield dict(zip(inputs, values, strict=True)), results


def graph_case(name, definition, output):
    config = v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        tf.import_graph_def(definition, name="")
        run = session.make_callable(output, inputs := ["x:0", "n:0"])
        found = list(samples(run, inputs, output))
    return Case(name, definition.SerializeToString(), found, {"outputs": [output]})


def cases(name, model):
    with control_flow_of_version_1(True), tf.Graph().as_default() as graph:
        y = tf.identity(model(*(v1.placeholder(s.dtype, s.shape, s.name) for s in SPECS)))
    yield graph_case(f"{name}, version 1", graph.as_graph_def(), y.name)
    function = tf.function(lambda x, n: {"y": model(x, n)}, autograph=False)
    concrete = function.get_concrete_function(*SPECS)
    frozen = convert_variables_to_constants_v2(concrete)
    yield graph_case(f"{name}, frozen", frozen.graph.as_graph_def(), frozen.outputs[0].name)
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(tf.Module(), folder, concrete)
        files = {"saved_model.pb": Path(folder, "saved_model.pb").read_bytes()}
        serve = tf.saved_model.load(folder).signatures["serving_default"]
        found = list(samples(lambda x, n: serve(x=x, n=n)["y"], "xn", "y"))
    yield Case(f"{name}, saved", files, found)


if __name__ == "__main__":
    made = [case for name, model in MODELS.items() for case in cases(name, model)]
    write_cases(Path(__file__).with_name("assertions.tar.xz"), made)
