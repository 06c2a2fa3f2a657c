"""Conditions, loops and lists."""

import tensorflow as tf

from tests.importers.tensorflow.cases import CUBE, M, op, v1, w


def nested(x):
    def outer(i, total):
        inner = tf.while_loop(lambda j, _: j < i, lambda j, y: (j + 1, y * 0.5 + x), (0, total))[1]
        return i + 1, tf.cond(i % 2 > 0, lambda: inner + 1, lambda: -inner)

    return tf.while_loop(lambda i, _: i < tf.shape(x)[0], outer, (0, x))


def growing(x):
    return tf.while_loop(
        lambda y: tf.shape(y)[0] < 5,
        lambda y: [tf.concat([y, y[-1:] + tf.cast(tf.shape(y)[0], y.dtype)], 0)],
        [x[:1]],
        [tf.TensorShape([None, None])],
    )


def filtered(x):
    def step(i, kept):
        return i + 1, tf.cond(x[i, 0] > 0, lambda: kept.write(kept.size(), x[i]), lambda: kept)

    kept = tf.TensorArray(tf.float32, 0, dynamic_size=True)
    return tf.while_loop(lambda i, _: i < tf.shape(x)[0], step, (0, kept))[1].stack()


def recurrence(x):
    def step(i, items):
        return i + 1, items.write(i, items.read(i - 1) * 0.5 + x[i])

    items = tf.TensorArray(tf.float32, tf.shape(x)[0], clear_after_read=False).write(0, x[0])
    return tf.while_loop(lambda i, _: i < tf.shape(x)[0], step, (1, items))[1].gather([2, 0])


def stopped_early(x, rounds):
    items = tf.TensorArray(tf.float32, 6, element_shape=[3])
    step = lambda i, items: (i + 1, items.write(i, x[i, :3]))  # noqa: E731
    return tf.while_loop(lambda i, _: i < rounds, step, (0, items))[1].stack()


def two_conditions(x):
    is_two = tf.shape(x)[0] < 3
    y, z = tf.cond(is_two, lambda: (t := tf.tanh(x), t + 1), lambda: (x[:1], tf.zeros([2, 2, 2])))
    return tf.cond(is_two, lambda: y * 2, lambda: tf.cond(x[0, 0, 0] > 0, lambda: y, lambda: z))


def decoded(x, turns, **declared):
    """A decoder's loop, which stops early, leaves gaps, and does not write at the turn's number."""

    def step(i, items):
        return i + 2, items.write(i, x[:, i] + 1)

    items = tf.TensorArray(tf.float32, 7, **declared)
    return tf.while_loop(lambda i, _: i < turns, step, (1, items))[1]


def breaks_early(x):
    """As AutoGraph writes `break`: the write lies in a branch."""

    def step(i, items):
        return i + 1, tf.cond(i < tf.shape(x)[0], lambda: items.write(i, x[i]), lambda: items)

    return tf.while_loop(lambda i, _: i < 4, step, (0, tf.TensorArray(tf.float32, 5)))[1].stack()


def stays_empty(x, **declared):
    def step(i, kept):
        return i + 1, tf.cond(x[i, 0] > 9, lambda: kept.write(kept.size(), x[i]), lambda: kept)

    kept = tf.TensorArray(tf.float32, 0, dynamic_size=True, **declared)
    return tf.while_loop(lambda i, _: i < tf.shape(x)[0], step, (0, kept))[1]


def ragged(x, size):
    """Items of 0, 1 and 2 rows. An empty one is not the same as an unset one."""
    items = tf.TensorArray(x.dtype, size, True, element_shape=[None, 3], infer_shape=False)
    step = lambda i, items: (i + 1, items.write(i, x[:i]))  # noqa: E731
    items = tf.while_loop(lambda i, _: i < 3, step, (0, items))[1]
    return items.concat(), items.read(0), items.read(1)


def computed_item_shape(x):
    """Filled in order, by a loop of no turn in the first sample and of one in the second."""
    shape, floats = tf.shape(x)[1:], {"element_dtype": tf.float32}
    items = op("TensorListReserve", shape, 3, **floats)
    step = lambda i, items: (i + 1, op("TensorListSetItem", items, i, x[i]))  # noqa: E731
    items = tf.while_loop(lambda i, _: i < tf.shape(x)[0] - 2, step, (0, items))[1]
    return op("TensorListStack", items, shape, **floats)


def split(x):
    items = tf.TensorArray(x.dtype, 2, clear_after_read=False, infer_shape=False)
    items = items.split(x[:5], [2, 3])
    return items.concat(), items.read(1), items.size()


def lists(x):
    shape, floats = tf.shape(x)[1:], {"element_dtype": tf.float32}

    def stacked(items):
        return op("TensorListStack", items, shape, **floats)

    pushed = op("EmptyTensorList", -1, -1, **floats)
    for row in (x[0], x[2], x[4], x[1]):
        pushed = op("TensorListPushBack", pushed, row)
    popped, last = op("TensorListPopBack", pushed, -1, **floats)
    rows, blank = op("TensorListFromTensor", x, shape), op("TensorListReserve", shape, 4, **floats)
    return [
        *map(stacked, [popped, blank, op("TensorListScatter", x[:2], [3, 1], shape)]),
        stacked(op("TensorListScatterV2", x[:2], [2, 0], shape, 5)),
        *(
            stacked(op("TensorListScatterIntoExistingList", y, x[:2], [3, 0]))
            for y in (blank, rows)
        ),
        *(stacked(op("TensorListResize", pushed, size)) for size in (2, 6)),
        stacked(op("TensorListSetItem", popped, 4, x[3], resize_if_index_out_of_bounds=True)),
        *(op("TensorListLength", items) for items in (popped, rows, blank)),
        op("TensorListConcat", pushed, **floats)[0],
        op("TensorListGetItem", blank, 1, shape, **floats),
        last,
    ]


def training_switch(x, is_training):
    """Batch normalization and dropout behind a placeholder, as TensorFlow 1's layers write them."""
    weights = w(4), w(4, seed=1)
    y, mean = tf.cond(
        is_training,
        lambda: v1.nn.fused_batch_norm(x, *weights)[:2],
        lambda: v1.nn.fused_batch_norm(x, *weights, -w(4), abs(w(4)), is_training=False)[:2],
    )
    return tf.cond(is_training, lambda: y + mean, lambda: -y)


def complex_branches(x, flag):
    z = tf.complex(x, x[::-1])
    return tf.math.real(tf.cond(flag, lambda: z * z, lambda: z * 1j))


def stateful(function):
    """A random number makes TensorFlow use If, Case and While in place of their stateless forms."""
    return lambda *xs: function(*xs) + 0 * tf.random.uniform([])


CONTROL_FLOW = {
    "training switch": ("f:n,3,2,4 b:", training_switch),
    "conditions": (CUBE, two_conditions),
    "constant branches": (CUBE, lambda x: tf.cond(tf.shape(x)[0] < 3, lambda: 1, lambda: 2)),
    "case": (
        CUBE,
        lambda x: tf.switch_case(tf.shape(x)[0] * 3 - 5, [lambda: x, lambda: -x, lambda: x * x]),
    ),
    "nested loops": (M, nested),
    "loop in a branch": (
        CUBE,
        lambda x: tf.cond(tf.shape(x)[0] < 3, lambda: nested(x)[1], lambda: x),
    ),
    "growing": (M, growing),
    "map": (CUBE, lambda x: tf.map_fn(lambda row: tf.reduce_sum(row, 0), x)),
    "scan": (M, lambda x: [tf.scan(tf.add, x), tf.scan(tf.add, x, x[0], reverse=True)]),
    "fold": (M, lambda x: tf.foldr(tf.subtract, x)),
    "filtered": (M, filtered),
    "recurrence": (M, recurrence),
    "stopped early": (M, lambda x: stopped_early(x, 4)),
    "no rounds": (M, lambda x: stopped_early(x, tf.shape(x)[0] - 50)),
    "split": (M, split),
}
# With lists that have unset items, which TensorFlow 1 refuses to stack.
ONLY_FUNCTIONAL = {
    "lists": (M, lists),
    "gaps": (M, lambda x: [decoded(x, 4).stack(), decoded(x, 4).read(2), decoded(x, 4).read(1)]),
    "gaps of a known rank": (CUBE, lambda x: decoded(x, 6, element_shape=[None, None]).stack()),
    "gaps of a known shape": ("f:2,w", lambda x: decoded(x, 4, element_shape=[2]).gather([0, 3])),
    "nothing written": ("f:2,w", lambda x: decoded(x, tf.shape(x)[1] - 50).stack()),
    "unset strings": ("s:n", lambda x: tf.TensorArray(x.dtype, 3).write(1, x).stack()),
    "computed item shape": (CUBE, computed_item_shape),
    "first item only": (
        M,
        lambda x: [(y := decoded(x[:, ::-1], 2)).stack(), y.read(0), y.concat()],
    ),
    "gaps joined": ("f:2,w", lambda x: decoded(x, 4).concat()),
    "ragged items": ("f:h,3", lambda x: [ragged(x, 0), ragged(x, 3)]),
    "breaks early": (CUBE, breaks_early),
    "stays empty": (
        "f:h,3",
        lambda x: [
            stays_empty(x).stack(),
            (y := stays_empty(x, element_shape=[3])).size(),
            y.stack(),
        ],
    ),
    "stateful forms": (
        "f:w b:",
        lambda x, flag: [
            tf.cond(flag, stateful(lambda: x), lambda: -x),
            tf.switch_case(tf.cast(flag, tf.int32), [stateful(lambda: x), lambda: -x]),
            tf.while_loop(lambda y: y < 9, stateful(lambda y: 2 * y + 1), [abs(x[0])]),
        ],
    ),
}
ONLY_SWITCHES = {
    "complex branches": ("f:w b:", complex_branches),
    "switch alone": ("f:w", lambda x: op("Switch", x, True)[1]),
    "array size": (M, lambda x: tf.TensorArray(x.dtype, 0, True).unstack(x).write(9, x[0]).size()),
}
# These are also stored as TensorFlow 2 freezes them.
FROZEN = ("conditions", "case", "nested loops", "loop in a branch", "filtered", "scan")
