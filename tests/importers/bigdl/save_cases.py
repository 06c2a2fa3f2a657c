"""Has BigDL itself save and run a small model for each line of cases.txt, and stores the results.

    python -m tests.importers.bigdl.save_cases

It needs Java 8, Python 3.7, pyspark 2.4.6, and either bigdl-dllib 2.4.0 with bigdl-core 2.3.0, or
bigdl 0.11.1. Each version has its own archive. Only new lines are run: delete it to run them all.
"""

import re
import sys
import tempfile
import zlib
from functools import reduce
from pathlib import Path

import numpy as np

from tests.importers.stored import Case, read_cases, write_cases

try:
    from bigdl.dllib.keras import autograd, models
    from bigdl.dllib.keras import layers as keras
    from bigdl.dllib.nn import layer as nn
    from bigdl.dllib.utils import common

    PACKAGE, ARCHIVE, LINES = "com.intel.analytics.bigdl.dllib.", "cases.tar.xz", ""
except ImportError:
    from bigdl.nn import layer as nn
    from bigdl.nn.keras import layer as keras
    from bigdl.nn.keras import topology as models
    from bigdl.util import common

    PACKAGE, ARCHIVE, autograd = "com.intel.analytics.bigdl.", "cases_0.11.tar.xz", None
    # SoftMax meant something else, and the others stand for each way in which a layer is saved.
    LINES = r"SoftM..\(|BatchNorm\w+\(\d|\| Linear|rnn\(GRU|graph\(2|K\.Dense\(3,a"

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


def dynamic_graph(count, body):
    """It has no Python class, so it takes its nodes from a static one."""
    inputs = [nn.Input() for _ in range(count)]
    java = common.callBigDlFunc("float", "createModel", inputs, [body(*inputs)])
    arguments = java.inputs(), java.outputs(), static("scala.None"), False
    return scala("DynamicGraph", *arguments)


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
    dynamic_graph=dynamic_graph,
    keras_graph=keras_graph,
    keras_seq=lambda layer: models.Sequential().add(layer),
    rnn=lambda cell: filled(nn.Recurrent(), cell),
    chain=chain,
    calm=calm,
    as_float=lambda count, *layers: chain(count, *layers, scala("ops.Cast")),
    layout=lambda name: static(PACKAGE + "nn.abstractnn.DataFormat$" + name),
)


def drawn(form):
    """An input. `2x3` is normal, and a mark before that asks for other values."""
    shape = [int(size) for size in form.lstrip("+#%?_").split("x")]
    x = RANDOM.standard_normal(shape).astype(np.float16)
    if form[0] == "+":
        x = abs(x) + 0.5
    elif form[0] == "#":  # Ids.
        x = RANDOM.randint(1, 5, shape)
    elif form[0] == "%":  # On a threshold or a tie, and just beside it.
        x = np.resize([0, 0.5, -0.5, 1.5, 2.5, -1.5, 0.48, 0.52, 7, -7], shape)
    elif form[0] == "?":
        x = np.resize([1, np.nan, np.inf, -np.inf, 0], shape)
    elif form[0] == "_":  # One step is all zeros, and another is only partly so.
        x[0, -1], x[1, 0] = 0, -abs(x[1, 0])
        x[1, 0, :1] = 0
    return x.astype(np.float32)


def forward(model, inputs):
    result = nn.Layer.forward(model, inputs if len(inputs) > 1 else inputs[0])
    return result if isinstance(result, list) else [result]


def case_of(line, path):
    RANDOM.seed(zlib.crc32(line.encode()))
    forms, expression = (part.strip() for part in line.split("|"))
    model, inputs = eval(expression, NAMES), [drawn(form) for form in forms.split()]
    if model.is_with_weights():
        # Weights of few bits keep the archive small.
        shapes = [w.shape for w in nn.Layer.get_weights(model)]
        nn.Layer.set_weights(model, [(RANDOM.randint(-11, 11, s) + 0.5) / 16 for s in shapes])
    if "BatchNorm" in expression:
        forward(model, inputs)  # Moves the running mean and variance.
    common.callBigDlFunc("float", "saveBigDLModule", model.value, path, None, True)
    loaded = nn.Layer(common.callBigDlFunc("float", "loadBigDLModule", path, None), "float")
    loaded.value.evaluate()
    feeds = {f"input_{at}": x for at, x in enumerate(inputs)}
    expected = {f"output_{at}": y for at, y in enumerate(forward(loaded, inputs))}
    shapes = {name: x.shape for name, x in feeds.items()}
    return Case(line, Path(path).read_bytes(), [(feeds, expected)], {"shapes": shapes})


def main():
    conf = common.create_spark_conf().setMaster("local[1]").set("spark.ui.enabled", "false")
    conf.set("spark.driver.bindAddress", "127.0.0.1").set("spark.driver.host", "127.0.0.1")
    common.get_spark_context(conf).setLogLevel("OFF")
    common.init_engine()
    archive, cases, refused = Path(__file__).with_name(ARCHIVE), [], []
    stored = {case.name: case for case in read_cases(archive)} if archive.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        for line in Path(__file__).with_name("cases.txt").read_text().splitlines():
            if "|" in line and re.search(LINES, line):
                try:
                    cases.append(stored.get(line) or case_of(line, f"{folder}/model.bigdl"))
                except Exception as error:  # Java's errors, as py4j passes them on.
                    refused.append(f"BigDL refuses {line}: {' '.join(str(error).split())[:300]}")
    write_cases(archive, cases)
    sys.exit("\n".join(refused) or 0)


if __name__ == "__main__":
    main()
