"""The models from which make_cases.py makes the stored cases. These modules need TensorFlow.

A model is a pair: its inputs, and a function of them. `f:n,3 i:n` is a float32 [n, 3] and an int32
[n]. A letter is a free size. Floats are drawn from a normal distribution, and integers from 0 to 3.
"""

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_library, op_def_registry

raw, nn, image, linalg, v1 = tf.raw_ops, tf.nn, tf.image, tf.linalg, tf.compat.v1
M, CUBE, IMAGES = "f:h,w", "f:n,h,w", "f:n,h,w,4"


def w(*shape, seed=0):
    """Weights that differ from each other, and are the same at each call."""
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def each(module, names):
    """A function that applies each of the named functions to its arguments."""
    return lambda *xs: [getattr(module, name)(*xs) for name in names.split()]


def op(kind, *inputs, name=None, **attributes):
    """Add a node as it is, also of an op that Python does not offer or would swap for another."""
    definition = op_def_registry.get(kind)
    arguments = {formal.name: x for formal, x in zip(definition.input_arg, inputs, strict=True)}
    # None asks for the default. A dtype that follows from an input must be left out.
    inferred = {x for arg in definition.input_arg for x in (arg.type_attr, arg.type_list_attr)}
    optional = {x.name for x in definition.attr if x.HasField("default_value")} - inferred
    attributes = (
        dict.fromkeys(optional - {x.number_attr for x in definition.input_arg}) | attributes
    )
    return op_def_library.apply_op(kind, name or kind.lstrip("_"), **arguments, **attributes)


def raws(names, **attributes):
    """As `each`, for ops by their names in the graph."""
    return lambda *xs: [op(name, *xs, **attributes) for name in names.split()]
