import numpy as np
import tflite
from flatbuffers import flexbuffers

from tests.importers.tflite.files import Subgraph, Tensor, constant, fed, model_of
from tests.importers.tflite.support import add, numbers, op, x


def handle():
    return op("VAR_HANDLE", to="resource", kind="VarHandle", shared_name="total", container="")


def initializer():
    first = handle()
    return Subgraph([], [first, op("ASSIGN_VARIABLE", *first.outputs, [1.0, 2.0], to=[])], [])


def accumulating(variable, term):
    """The ops that add `term` to the variable."""
    read = op("READ_VARIABLE", variable, to=Tensor(shape=(2,)))
    added = op("ADD", *read.outputs, term, to=Tensor(shape=(2,)), kind="Add")
    return [read, added, op("ASSIGN_VARIABLE", variable, *added.outputs, to=[])]


def function(name, *operands, to="float32", **options):
    """A subgraph of one op."""
    inputs = [each for each in operands if isinstance(each, Tensor)]
    only = op(name, *operands, to=to, **options)
    return Subgraph(inputs, [only], only.outputs)


def below(limit, *others):
    test = function("LESS", Tensor("int32"), limit, to="bool")
    test.inputs += others
    return test


ONCE = op("CALL_ONCE", to=[], kind="CallOnce", init_subgraph_index=1)

for flag in (False, True):
    add(
        "IF",
        model_of(
            op(
                "IF",
                fed([flag]),
                x(2, 3),
                to=Tensor(shape=(2, 3)),
                kind="If",
                then_subgraph_index=1,
                else_subgraph_index=2,
            )
        ),
        *(function(name, Tensor(shape=(2, 3)), to=Tensor(shape=(2, 3))) for name in ("NEG", "ABS")),
    )

# One value counts, one grows, and one is handed on.
for start in (0, 5):
    count, rows, row = Tensor("int32"), Tensor(shape=(None, 2)), Tensor(shape=(1, 2))
    turn = [
        op("ADD", count, 1, to="int32", kind="Add"),
        op("CONCATENATION", rows, row, to=Tensor(shape=(None, 2)), kind="Concatenation"),
    ]
    add(
        "WHILE",
        model_of(
            op(
                "WHILE",
                fed(start),
                x(1, 2),
                numbers(1, 2),
                to=["int32", "float32", "float32"],
                kind="While",
                cond_subgraph_index=1,
                body_subgraph_index=2,
            )
        ),
        below(3, Tensor(shape=(None, 2)), Tensor(shape=(1, 2))),
        Subgraph([count, rows, row], turn, [*turn[0].outputs, *turn[1].outputs, row]),
    )

add(
    "STABLEHLO_COMPOSITE",
    model_of(
        op(
            "STABLEHLO_COMPOSITE",
            x(3),
            to=Tensor(shape=(3,)),
            kind="StableHLOComposite",
            name="odd.neg",
            decomposition_subgraph_index=1,
            composite_attributes=np.frombuffer(flexbuffers.Dumps({}), np.uint8),
        )
    ),
    function("NEG", Tensor(shape=(3,)), to=Tensor(shape=(3,))),
)

first = handle()
last = op("READ_VARIABLE", *first.outputs, to=Tensor(shape=(2,)))
add("variable", model_of(ONCE, first, *accumulating(*first.outputs, x(2)), last), initializer())

first, count, passed = handle(), Tensor("int32"), Tensor("resource")
loop = op(
    "WHILE",
    fed(0),
    *first.outputs,
    to=["int32", "resource"],
    kind="While",
    cond_subgraph_index=2,
    body_subgraph_index=3,
)
counting = op("ADD", count, 1, to="int32", kind="Add")
add(
    "variable",
    model_of(ONCE, first, loop, op("READ_VARIABLE", *first.outputs, to=Tensor(shape=(2,)))),
    initializer(),
    below(3, Tensor("resource")),
    Subgraph(
        [count, passed], [counting, *accumulating(passed, [0.5, 1.0])], [*counting.outputs, passed]
    ),
)


def vocabulary():
    kinds = {"key_dtype": tflite.TensorType.STRING, "value_dtype": tflite.TensorType.INT64}
    return op("HASHTABLE", to=Tensor("resource", (1,)), kind="Hashtable", table_id=7, **kinds)


first, second = vocabulary(), vocabulary()
contents = constant(["red", "grün", "blue"], object), constant([4, 0, 9], "int64")
filling = op("HASHTABLE_IMPORT", *second.outputs, *contents, to=[], kind="HashtableImport")
words = fed([["blue", ""], ["grün", "Red"]], object)
for last in (
    op("HASHTABLE_FIND", *first.outputs, words, constant([-1], "int64"), to="int64"),
    op("HASHTABLE_SIZE", *first.outputs, to="int64"),
):
    add("HASHTABLE", model_of(ONCE, first, last), Subgraph([], [second, filling], []))
