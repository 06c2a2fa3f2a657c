"""Models that assign variables, draw seeded random numbers, or fill tables when they load."""

import numpy as np
import tensorflow as tf

from tests.importers.tensorflow.cases import nn, op, v1, w

ROW_UPDATES = ("Update", "Add", "Sub", "Mul", "Div", "Min", "Max")
ND_UPDATES = ("Update", "Add", "Sub", "Min", "Max")
VOCABULARY = "blue\t7\t0.5\r\nred\t-2\t1e3\r\ngrün\t4\t-1\r\nnone of these\t9\t2\n"
FILE = tf.lookup.TextFileIndex


def reference(initial):
    return v1.Variable(initial, use_resource=False)


def after(write, read):
    with tf.control_dependencies([write]):
        return read()


def updated(prefix, kinds, indices, updates):
    """For each kind of scatter, a variable of its own after that scatter."""
    results = []
    for kind in kinds:
        v = v1.Variable(w(4, 3), use_resource=prefix.startswith("Resource"))
        is_resource = hasattr(v, "handle")
        write = op(prefix + kind, v.handle if is_resource else v, indices, updates)
        results.append(after(write, v.read_value) if is_resource else write)
    return results


def assignments(x):
    total, last, rows = reference(w(3)), reference(w(3, seed=1)), reference(w(4, 3))
    before = last * 1
    return [
        v1.assign_sub(v1.assign_add(total, x), x * x),
        after(after(before, lambda: v1.assign(last, x)), lambda: before - last),
        rows[1::2, ::-1].assign(tf.stack([x, -x])),
    ]


def moving_average(x, is_training):
    """Updated in the branch for training, as in TensorFlow 1's batch normalization."""
    mean = reference(w(3))

    def train():
        update = lambda: v1.assign_sub(mean, 0.3 * (mean - x)) * 1  # noqa: E731
        return tf.cond(x[0] > -9, update, lambda: x)

    return tf.cond(is_training, train, lambda: x - mean)


def dropout_in_a_loop(x):
    def step(i, y):
        dropped = tf.cond(i % 2 > 0, lambda: nn.dropout(y, 0.3, seed=5), lambda: y)
        return i + 1, dropped + tf.random.uniform(tf.shape(x), seed=6)

    return tf.while_loop(lambda i, _: i < 4, step, (0, x), parallel_iterations=1)[1]


# Frozen graphs with the control flow of TensorFlow 1.
GRAPHS = {
    "assignments": ("f:3", assignments),
    "row scatters": ("f:2,3", lambda x: updated("Scatter", ROW_UPDATES, [3, 1], x)),
    "resource row scatters": (
        "f:2,3",
        lambda x: updated("ResourceScatter", ROW_UPDATES, [3, 1], x),
    ),
    "one scalar for all rows": (
        "f:",
        lambda x: updated("Scatter", ["Mul", "Div"], [[3, 1], [0, 3]], x),
    ),
    "scatters": ("f:2", lambda x: updated("ScatterNd", ND_UPDATES, [[3, 1], [0, 2]], x)),
    "resource scatters": (
        "f:2",
        lambda x: updated("ResourceScatterNd", ND_UPDATES, [[3, 1], [0, 2]], x),
    ),
    "moving average": ("f:3 b:", moving_average),
    "seeded random": (
        "f:h,3",
        lambda x: [
            op("RandomUniform", tf.shape(x), dtype=tf.float32, seed=-3, seed2=1 << 40),
            op("RandomUniform", tf.shape(x)[:1], dtype=tf.float64, seed2=4),
            op("RandomStandardNormal", tf.shape(x), dtype=tf.float32, seed=7),
            op("RandomUniformInt", tf.shape(x), -4, 90, seed=1, seed2=2),
        ],
    ),
    "seeded dropout": (
        "f:h,3 b:",
        lambda x, is_training: [
            nn.dropout(x, tf.cast(is_training, x.dtype) / 2, seed=1),
            tf.cond(is_training, lambda: nn.dropout(x, 0.4, seed=2), lambda: x),
        ],
    ),
    "seeded dropout in a loop": ("f:h,3", dropout_in_a_loop),
}


def counters(module, _):
    module.total, module.rows, module.fixed = (tf.Variable(w(*s)) for s in ([3], [4, 3], [3, 3]))

    @tf.function
    def add(x):
        module.total.assign_add(x)
        return module.total * 1

    def call(x):
        before, middle = module.total * 1, add(x)
        module.total.assign_sub(0.5 * add(-x * x))
        module.rows[1:3].assign(x)
        rows = module.rows.sparse_read([2, 0]), module.rows.gather_nd([[1, 2]])
        shape = op("VariableShape", module.rows.handle)
        return before, middle, module.total * 1, rows[0] @ module.fixed, rows[1], shape

    return call


def writes_in_bodies(module, _):
    module.first, module.second, module.turns = (
        tf.Variable(w(3)),
        tf.Variable(-w(3)),
        tf.Variable(0),
    )

    def call(x, flag):
        if flag:
            module.first.assign(module.first * x)
        else:
            module.second.assign_add(module.first)
        for i in tf.range(3):
            x += module.second
            if i > 0:
                module.second.assign(tf.tanh(x))
            module.turns.assign_add(i)
        tf.switch_case(module.turns // 3, [tf.no_op] * 2 + [lambda: module.first.assign(x).op])
        return x + module.first, module.turns + 0

    return call


def growing_cache(module, _):
    module.cache = tf.Variable(tf.zeros([0, 3]), shape=[None, 3])
    return lambda x: module.cache.assign(tf.concat([module.cache, x], 0)) * 2


def dropout_in_bodies(module, _):
    return lambda x, flag: tf.cond(flag, lambda: dropout_in_a_loop(x), lambda: x)


def dropout_called_twice(module, _):
    drop = tf.function(lambda x: nn.dropout(x, 0.5, seed=1))
    return lambda x: [drop(x), drop(x + 1)]


def complex_weights(module, _):
    module.weights = tf.Variable(w(4, 3) + 1j * w(4, 3, seed=1), dtype=tf.complex64)

    def call(x):
        z = tf.signal.rfft(x) * module.weights[0] + module.weights.sparse_read([2])
        return tf.math.real(z), tf.math.imag(z)

    return call


def generator(module, _):
    module.generator = tf.random.Generator.from_state([-300, 7, -5], "philox")
    return lambda x: [x + module.generator.normal(tf.shape(x)), module.generator.uniform([2])]


def stored_strings(module, _):
    module.names = tf.Variable([["", "grün"], ["x" * 200, "red"]])
    module.table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0)
    module.table.insert(["red", "grün"], np.int64([3, 1]))
    return lambda words: tf.gather(tf.reshape(module.names, [4]), module.table.lookup(words))


def vocabulary_file(folder):
    (path := folder / "words.txt").write_bytes(VOCABULARY.encode())
    return str(path)


def asset_tables(module, folder):
    def table(keys, values, default, **settings):
        contents = tf.lookup.TextFileInitializer(
            vocabulary_file(folder), *keys, *values, **settings
        )
        return tf.lookup.StaticHashTable(contents, default)

    words, numbers = (tf.string, 0), (tf.int64, FILE.LINE_NUMBER)
    module.tables = [
        table(words, numbers, -1, vocab_size=3, value_index_offset=2),
        table(words, (tf.int64, 1), -1),
        table(words, (tf.float32, 2), 0.25),
        table(numbers, (tf.string, FILE.WHOLE_LINE), "?"),
        table(numbers, (tf.string, 0), "?", delimiter="e"),
    ]
    return lambda x, ids: [t.lookup(x if t.key_dtype == tf.string else ids) for t in module.tables]


def table_in_a_loop(module, _):
    contents = tf.lookup.KeyValueTensorInitializer([1, 3], [0.5, 2.0])
    module.table = tf.lookup.StaticHashTable(contents, -1.0)
    return lambda x: tf.map_fn(module.table.lookup, x, fn_output_signature=tf.float32)


# SavedModels of TensorFlow 2.
MODULES = {
    "counters": ("f:3", counters),
    "writes in branches and loops": ("f:3 b:", writes_in_bodies),
    "growing cache": ("f:n,3", growing_cache),
    "seeded dropout in functions": ("f:h,3 b:", dropout_in_bodies),
    "generator": ("f:n,3", generator),
    "strings and a mutable table": ("s:n,t", stored_strings),
    "one seeded function, called twice": ("f:h,3", dropout_called_twice),
    "complex weights": ("f:n,4", complex_weights),
    "tables from assets": ("s:n,t l:t", asset_tables),
    "table in a loop": ("i:n,t", table_in_a_loop),
}


def embedding(folder, words):
    contents = tf.lookup.TextFileInitializer(
        vocabulary_file(folder), tf.string, 0, tf.int64, FILE.LINE_NUMBER
    )
    ids = v1.lookup.StaticHashTable(contents, 0).lookup(words)
    return tf.gather(reference(w(4, 3)), ids) + v1.Variable(w(3), use_resource=True)


# SavedModels of TensorFlow 1.
SESSIONS = {"assets and variables of version 1": ("s:n,t", embedding)}
