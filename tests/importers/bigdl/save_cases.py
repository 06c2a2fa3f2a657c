"""Has BigDL itself save a small model for each line of cases.txt, with inputs and outputs.

    python save_cases.py FOLDER [PATTERN]
    BIGDL_CASES=FOLDER pytest tests/importers/bigdl/test_against_bigdl.py

The first command needs Java 8, Python 3.7, pyspark 2.4.6, and either bigdl-dllib 2.4.0 with
bigdl-core 2.3.0, or bigdl 0.11.1. It lists the cases that BigDL refuses.
"""

import hashlib
import re
import sys
from functools import reduce
from pathlib import Path

import numpy as np

try:
    from bigdl.dllib.keras import autograd, models
    from bigdl.dllib.keras import layers as keras
    from bigdl.dllib.nn import layer as nn
    from bigdl.dllib.utils import common

    PACKAGE = "com.intel.analytics.bigdl.dllib."
except ImportError:
    from bigdl.nn import layer as nn
    from bigdl.nn.keras import layer as keras
    from bigdl.nn.keras import topology as models
    from bigdl.util import common

    PACKAGE, autograd = "com.intel.analytics.bigdl.", None

RANDOM = np.random.RandomState(0)


def filled(container, *layers):
    for layer in layers:
        container.value.add(layer.value)
    return container


def static(name):
    return (
        common.get_spark_context()
        ._jvm.java.lang.Class.forName(name + "$")
        .getField("MODULE$")
        .get(None)
    )


def scala(name, *arguments, of="Float"):
    """A layer that has no Python class. `of` is its second type parameter."""
    jvm = common.get_spark_context()._jvm
    path = PACKAGE + (name if name.startswith("keras") else "nn." + name)
    constructor = jvm.java.lang.Class.forName(path).getConstructors()[0]
    kinds = [kind.getSimpleName() for kind in constructor.getParameterTypes()]
    types = ["Float", of][: kinds.count("ClassTag")]
    tags = [getattr(static("scala.reflect.ClassTag"), kind)() for kind in types]
    numeric = PACKAGE + "tensor.TensorNumericMath$TensorNumeric$Numeric"
    numerics = [static(numeric + kind) for kind in types][: kinds.count("TensorNumeric")]
    return nn.Layer.of(getattr(jvm, path)(*arguments, *tags, *numerics))


def ints(*values):
    gateway = common.get_spark_context()._gateway
    array = gateway.new_array(gateway.jvm.int, len(values))
    for at, value in enumerate(values):
        array[at] = value
    return array


def const(value):
    """A layer that gives constant integers. A number makes a scalar."""
    tag = static("scala.reflect.ClassTag").Int()
    numeric = static(PACKAGE + "tensor.TensorNumericMath$TensorNumeric$NumericInt")
    tensors = static(PACKAGE + "tensor.Tensor")
    array = np.array(value)
    made = tensors.apply(ints(*array.shape or [1]), tag, numeric)
    for place in np.ndindex(array.shape or (1,)):
        made.update(ints(*(at + 1 for at in place)), array.reshape(array.shape or 1)[place].item())
    if not array.ndim:
        made = made.select(1, 1)
    return scala("tf.Const", made, of="Int")


def given(layer, *constants):
    """`layer`, on the input and on constants."""
    return lambda x: layer([x, *(const(value)() for value in constants)])


def chain(count, *layers):
    """Like `seq`, for ops, which only a graph may hold."""
    return graph(
        count, lambda *xs: reduce(lambda x, f: f(x), layers, list(xs) if xs[1:] else xs[0])
    )


def calm(cell):
    """BigDL's `evaluate` does not reach the dropout inside a cell."""
    cell.value.cell().evaluate()
    return cell


def seq(*layers):
    return filled(nn.Sequential(), *layers)


def graph(count, body):
    inputs = [nn.Input() for _ in range(count)]
    return nn.Model(inputs, body(*inputs))


def keras_graph(shapes, body):
    inputs = [keras.Input(shape=shape) for shape in shapes]
    return models.Model(inputs, body(*inputs))


NAMES = dict(
    vars(nn),
    K=keras,
    A=autograd,
    np=np,
    filled=filled,
    scala=scala,
    ints=ints,
    const=const,
    given=given,
    seq=seq,
    graph=graph,
    keras_graph=keras_graph,
    keras_seq=lambda layer: models.Sequential().add(layer),
    rnn=lambda cell: filled(nn.Recurrent(), cell),
    chain=chain,
    calm=calm,
    as_float=lambda count, *layers: chain(count, *layers, scala("ops.Cast")),
    layout=lambda name: static(PACKAGE + "nn.abstractnn.DataFormat$" + name),
)


def drawn(form):
    """`2x3` is normal, `+2x3` positive, `#2x3` ids from 1 to 4, `_2x3x4` has a step of zeros."""
    shape = [int(size) for size in form.lstrip("+#_").split("x")]
    x = RANDOM.randint(1, 5, shape) if form[0] == "#" else RANDOM.standard_normal(shape)
    if form[0] == "_":
        x[0, -1] = 0
    return (abs(x) + 0.5 if form[0] == "+" else x).astype(np.float32)


def forward(model, inputs):
    result = nn.Layer.forward(model, inputs if len(inputs) > 1 else inputs[0])
    return result if isinstance(result, list) else [result]


def save(folder, forms, expression):
    model, inputs = eval(expression, NAMES), [drawn(form) for form in forms.split()]
    if model.is_with_weights():
        weights = nn.Layer.get_weights(model)
        nn.Layer.set_weights(model, [RANDOM.uniform(-0.7, 0.7, w.shape) for w in weights])
    if "BatchNorm" in expression:
        forward(model, inputs)  # Moves the running mean and variance.
    folder.mkdir(parents=True, exist_ok=True)
    path = str(folder / "model.bigdl")
    common.callBigDlFunc("float", "saveBigDLModule", model.value, path, None, True)
    loaded = nn.Layer(common.callBigDlFunc("float", "loadBigDLModule", path, None), "float")
    loaded.value.evaluate()
    outputs = forward(loaded, inputs)
    np.savez(folder / "inputs.npz", **{f"input_{at}": x for at, x in enumerate(inputs)})
    np.savez(folder / "expected.npz", **{f"output_{at}": y for at, y in enumerate(outputs)})
    (folder / "case.txt").write_text(f"{forms} | {expression}")


def main(target, pattern=""):
    conf = common.create_spark_conf().setMaster("local[1]").set("spark.ui.enabled", "false")
    conf.set("spark.driver.bindAddress", "127.0.0.1").set("spark.driver.host", "127.0.0.1")
    common.get_spark_context(conf).setLogLevel("OFF")
    common.init_engine()
    lines = Path(__file__).with_name("cases.txt").read_text().splitlines()
    for line in lines:
        if "|" in line and re.search(pattern, line):
            name = hashlib.sha1(line.encode()).hexdigest()[:12]
            try:
                save(Path(target, name), *(part.strip() for part in line.split("|")))
            except Exception as error:
                print("REFUSED", line, " ".join(str(error).split())[:300], file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
