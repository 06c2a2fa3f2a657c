"""A run fails wherever PyTorch's own run of the program would, for a guard or an assertion."""

import collections
import itertools
import pickle

import numpy as np
import onnxruntime
import pytest

import graphrun
from graphrun import GraphrunError
from tests.importers.pytorch.files import edited

torch = pytest.importorskip("torch")
Dim = torch.export.Dim
Pair = collections.namedtuple("Pair", "low high")
torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="test_guards.Pair")


def exported(function, *examples, shapes=None):
    from tests.importers.pytorch.exporting import Function

    shapes = shapes or tuple([Dim.AUTO] * x.ndim for x in examples)
    return torch.export.export(Function(function), examples, dynamic_shapes=(shapes,))


def outcome(run, *arguments):
    """The first result's values, or None for a refusal."""
    try:
        result = run(*arguments)
    except (GraphrunError, AssertionError, RuntimeError):
        return None
    return (result["output_0"] if isinstance(result, dict) else result).tolist()


def check_refuses_as_pytorch_does(program, samples):
    model, module = graphrun.load(program, engine="numpy"), program.module()
    names, wanted = program.graph_signature.user_inputs, [outcome(module, *x) for x in samples]
    feeds = ({name: x.numpy() for name, x in zip(names, each, strict=True)} for each in samples)
    assert [outcome(model.run, x) for x in feeds] == wanted
    assert 0 < wanted.count(None) < len(wanted)


@pytest.fixture(scope="module")
def branching():
    return exported(lambda x: x * 2 if x.shape[0] > 4 else x + 1, torch.ones(6, 2))


@pytest.mark.parametrize("form", ["compiled", "numpy", "pickle", ".onnx", ".onnxtxt", ".json"])
def test_a_size_that_takes_the_other_branch_fails(branching, tmp_path, form):
    model = graphrun.load(branching, engine="compiled" if form == "compiled" else "numpy")
    if form == "pickle":
        model = pickle.loads(pickle.dumps(model))
    elif form.startswith("."):
        model.save(tmp_path / f"model{form}", optimize=form == ".onnx")
        model = graphrun.load(tmp_path / f"model{form}", engine="numpy")
    for _ in range(2):  # A run with sizes that were seen before may take a shorter path.
        assert model.run({"inputs_0": np.ones((5, 1), np.float32)})["output_0"].sum() == 10
        message = r"'inputs_0' has size 4 on axis 0, but the model requires 'inputs_0.shape\[0\] >"
        with pytest.raises(GraphrunError, match=message):
            model.run({"inputs_0": np.ones((4, 1), np.float32)})
    assert len(model.to_onnx().graph.node) == 1


def test_a_size_cannot_be_fixed_outside_its_bounds(branching):
    graphrun.load(branching, shapes={"inputs_0": (5, 3)})
    with pytest.raises(GraphrunError, match="has size 4 on axis 0"):
        graphrun.load(branching, shapes={"inputs_0": (4, 3)})


def test_generated_inputs_meet_the_guards(branching):
    report = graphrun.validate(branching, runtime="torch", samples=4)
    assert report.verdict == "agree"


def test_guards_that_are_no_bounds():
    def function(x, y):
        is_even = x.shape[0] % 2 == 0 and int(y.shape[0] * 1.5) != 6
        return x.sum() * y.sum() if is_even and max(x.shape[0], 3) < y.shape[0] else x.sum()

    samples = [(torch.ones(a), torch.ones(b)) for a in range(8) for b in range(8)]
    check_refuses_as_pytorch_does(exported(function, torch.ones(4), torch.ones(7)), samples)


def test_equal_and_derived_sizes():
    n, m = Dim("n", max=3), Dim("m", min=2)
    sizes = ((2, n), (2, n), (5, 2 * n + 1), (6, 3 * m), (5, 2 * m + 1))
    program = exported(
        lambda *xs: torch.cat(xs).sum(),
        *(torch.ones(size) for size, _ in sizes),
        shapes=tuple([dim] for _, dim in sizes),
    )
    choices = itertools.product((1, 3, 4), (1, 3, 4), (3, 7, 9), (3, 6, 7), (3, 5))
    check_refuses_as_pytorch_does(program, [tuple(map(torch.ones, each)) for each in choices])


def test_a_guard_finds_its_input_in_any_container():
    class Nested(torch.nn.Module):
        def forward(self, flag, Images, pair, *rest, key):
            tensors = Images["a b"][0], Images[3], pair.high, *rest, key
            return sum(x.sum() for at, x in enumerate(tensors) if x.shape[0] != 3 + at)

    tensors, shapes = [torch.ones(9 + at) for at in range(6)], torch.export.ShapesCollection()
    for x in tensors:
        shapes[x] = [Dim.AUTO]
    arguments = True, {"a b": tensors[:1], 3: tensors[1]}, Pair(tensors[5], tensors[2]), tensors[3]
    program = torch.export.export(Nested(), arguments, {"key": tensors[4]}, dynamic_shapes=shapes)
    model = graphrun.load(program, engine="numpy")
    feeds = dict.fromkeys(model.inputs, np.ones(2, np.float32))
    assert model.run(feeds)["output_0"] == 10
    for at, name in enumerate(("images_a_b_0", "images_3", "pair_high", "rest_0", "key")):
        with pytest.raises(GraphrunError, match=f"input '{name}' has size {3 + at}"):
            model.run({**feeds, name: np.ones(3 + at, np.float32)})


def test_a_guard_on_an_int():
    def function(x, n):
        return x * n if n > 3 else x

    program = exported(function, torch.ones(2), 5, shapes=(None, Dim.AUTO))
    model = graphrun.load(program, engine="numpy")
    assert model.run({"inputs_0": [1, 2], "inputs_1": 4})["output_0"].tolist() == [4, 8]
    with pytest.raises(GraphrunError, match="'inputs_1' is 3, but the model requires 'inputs_1 >"):
        model.run({"inputs_0": [1, 2], "inputs_1": 3})


def test_a_size_that_may_have_one_value_is_fixed_for_every_runtime():
    data = edited("network", lambda x: x.update(guards_code=["L['x'].size()[0] == 2"]))
    assert graphrun.load(data).inputs["x"].shape == (2, 5, 6)


def asserting(x):
    count, large = (x > 0).sum().item(), x[x > 1]
    torch._check(count <= 3)
    torch._check(large.shape[0] >= 1)
    torch._assert_async((x < 9).all(), "it is below 9")
    return x * 2 if count < 4 else x


@pytest.mark.parametrize("form", ["compiled", "numpy", "onnxruntime"])
def test_a_runtime_assertion_fails_by_name(form):
    run = runner(exported(asserting, torch.ones(5)), form)
    assert [y.tolist() for y in run(torch.tensor([2.0, 1, 1, 0]))] == [[4, 2, 2, 0]]
    failures = {
        "item <= 3": (2, 1, 1, 1),
        r"index.shape\[0\] >= 1": (1, 1, 1, 0),
        "it is below 9": (9, 1, 1, 0),
    }
    for message, values in failures.items():
        wording = "assert {}" if form == "onnxruntime" else "the model asserts '{}', which is false"
        with pytest.raises(Exception, match=wording.format(message)):
            run(torch.tensor(values).float())


@pytest.mark.parametrize("size", [None, Dim("n", max=9), Dim.AUTO])
def test_an_assertion_that_cannot_fail_costs_no_node(size):
    def function(x):
        return x[x[:, 0] > 0], x.nonzero(), x.masked_select(x[0] > 0), x.unique()

    model = graphrun.load(exported(function, torch.ones(5, 2), shapes=({0: size},)))
    assert not [node.name for node in model.to_onnx().graph.node if "assert" in node.name]


def test_a_bound_below_what_the_op_guarantees_is_checked():
    def function(x):
        kept = x.masked_select(x[0] > 0)
        torch._check(kept.shape[0] <= 3)
        return kept

    program = exported(function, torch.ones(2, 2), shapes=(None,))
    check_refuses_as_pytorch_does(program, [(torch.eye(2),), (torch.ones(2, 2),)])


def runner(program, form):
    """Gives the outputs for one input, in an engine or after conversion."""
    model = graphrun.load(program, engine="compiled" if form == "compiled" else "numpy")
    if form != "onnxruntime":
        return lambda x: list(model.run({"inputs_0": x.numpy()}).values())
    session = onnxruntime.InferenceSession(model.to_onnx(optimize=True).SerializeToString())
    return lambda x: session.run(None, {"inputs_0": x.numpy()})


def checked_by_hand(x):
    y, info = torch.linalg.inv_ex(x)
    torch.ops.aten._linalg_check_errors(info, "linalg.inv", is_matrix=False)
    return y


SINGULAR = "the matrix is not singular"
RAISING = {
    "inv": (lambda x: torch.linalg.inv(x), SINGULAR),
    "inv_ex": (lambda x: torch.linalg.inv_ex(x, check_errors=True)[1], SINGULAR),
    "solve": (lambda x: torch.linalg.solve(x, x[0, 0]), SINGULAR),
    "lu_factor": (lambda x: torch.linalg.lu_factor(x)[1], SINGULAR),
    "tensorinv": (lambda x: torch.linalg.tensorinv(x[1], 1), SINGULAR),
    "tensorsolve": (lambda x: torch.linalg.tensorsolve(x[1], x[0, 0]), SINGULAR),
    "matrix_power": (lambda x: torch.linalg.matrix_power(x, -2), SINGULAR),
    "cholesky_inverse": (lambda x: torch.cholesky_inverse(x), SINGULAR),
    "cholesky": (lambda x: torch.linalg.cholesky(x), "the matrix is positive-definite"),
    "by_hand": (checked_by_hand, "linalg.inv succeeds"),
}


@pytest.mark.parametrize("name", RAISING)
def test_a_singular_matrix_fails_as_in_pytorch(name):
    function, claim = RAISING[name]
    good = torch.tensor([[[2.0, 1], [1, 3]], [[1e-6, 0], [0, 5e8]]])
    bad = torch.stack([good[0], torch.tensor([[1.0, 0], [0, 0]])])
    with pytest.raises(RuntimeError):
        function(bad)
    program = exported(function, good, shapes=(None,))
    for form in ("numpy", "onnxruntime", *["compiled"] * (name == "inv")):
        run = runner(program, form)
        np.testing.assert_allclose(run(good)[0], function(good), 1e-5)
        wording = f"assert {claim}" if form == "onnxruntime" else f"the model asserts '{claim}'"
        with pytest.raises(Exception, match=wording):
            run(bad)


@pytest.mark.parametrize("form", ["numpy", "onnxruntime"])
def test_an_op_that_returns_its_error_code_does_not_fail(form):
    """float64's rounding leaves the first matrix with a last pivot of 1e-16."""

    def codes(x):
        linalg = torch.linalg
        found = linalg.inv_ex(x), linalg.solve_ex(x, x), linalg.lu_factor_ex(x)
        return [each[-1] for each in (*found, linalg.cholesky_ex(x))]

    x = torch.stack([torch.arange(1.0, 10).view(3, 3), torch.eye(3)])
    got = runner(exported(codes, x, shapes=(None,)), form)(x)
    assert [y.tolist() for y in got] == [[3, 0], [3, 0], [3, 0], [2, 0]]
