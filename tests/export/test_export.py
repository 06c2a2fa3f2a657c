"""What an exported or saved model holds."""

import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner

import graphrun
from graphrun.cli import main
from graphrun.export import exported
from graphrun.formats.onnx.writer import to_proto
from graphrun.model import loaded as contents
from tests.export.support import assert_all_close, floats, in_onnxruntime, loaded, op_names, parsed

CUSTOM = "g (float[batch, 3] x) => (y) { [top] y = libnd4j.mergemax(x, x) }"
WITH_FUNCTION = """g (float[n] x) => (float[n] y) { y = local.Twice(x) }
    <domain: "local", opset_import: ["": 21]> Twice (a) => (b) { b = Add(a, a) }"""


def test_names_dimensions_and_metadata_survive():
    source = parsed(CUSTOM)
    source.doc_string = "about"
    source.metadata_props.add(key="author", value="lab")
    exported = graphrun.load(source).to_onnx()
    assert onnx.helper.printable_value_info(exported.graph.output[0]) == "%y[FLOAT, batchx3]"
    assert (exported.doc_string, exported.metadata_props) == ("about", source.metadata_props)
    assert exported.graph.node[-1].name == "top"
    assert [entry.domain for entry in exported.opset_import] == [""]


def test_json_keeps_custom_ops_and_onnx_lowers_them(tmp_path):
    loaded(CUSTOM).save(tmp_path / "m.json")
    assert "libnd4j.mergemax" in (tmp_path / "m.json").read_text()
    graphrun.load(tmp_path / "m.json").save(tmp_path / "m.onnx")
    assert_all_close(in_onnxruntime(tmp_path / "m.onnx", {"x": floats(2, 3)}), [floats(2, 3)])


def test_onnx_to_json_and_back_loses_nothing(tmp_path):
    source = parsed(WITH_FUNCTION)
    graphrun.load(source).save(tmp_path / "m.json")
    graphrun.load(tmp_path / "m.json").save(tmp_path / "m.onnx")
    assert onnx.printer.to_text(onnx.load(tmp_path / "m.onnx")) == onnx.printer.to_text(source)


def test_to_onnx_inlines_functions():
    assert op_names(loaded(WITH_FUNCTION).to_onnx()) == ["Add"]


def test_types_that_are_out_of_date_are_inferred_anew():
    model = loaded("g (float[2] x) => (float[5] y) <float[7] a> { a = Relu(x) y = Neg(a) }")
    assert in_onnxruntime(model.to_onnx(), {"x": floats(2)})[0].shape == (2,)


@pytest.mark.parametrize("dims", [[], [1], [1, 3], [1, 2, 3]])
def test_an_output_may_have_a_rank_that_is_known_only_when_running(dims):
    model = loaded(
        "g (float[2, 3, 4] x, int64[k] d) => (y, s) { y = bigdl.Sum(x, d) s = Shape(y) }"
    )
    feeds = {"x": floats(2, 3, 4), "d": np.array(dims, np.int64)}
    assert_all_close(in_onnxruntime(model.to_onnx(), feeds), model.run(feeds).values(), atol=1e-5)


def test_repeated_node_names_are_made_distinct():
    model = loaded("g (float[2] x) => (y) { [same] a = Neg(x) [same] y = Neg(a) }")
    assert_all_close(in_onnxruntime(model.to_onnx(), {"x": floats(2)}), [floats(2)])


def test_a_node_with_wrong_types_is_named():
    model = loaded("g (float[2] x, int64[2] n) => (float[2] y) { y = Add(x, n) }")
    with pytest.raises(graphrun.GraphrunError, match=r"node 'y' \(Add\)"):
        model.to_onnx()


def test_a_convolution_that_does_not_fit_is_blamed_and_not_a_later_node():
    model = loaded("""g (float[1, 4, 4, 1] x, float[2, 1, 3, 3] w, float[8, 2] m) => (y) {
        c = Conv(x, w) f = Flatten(c) y = Gemm(f, m) }""")
    with pytest.raises(graphrun.GraphrunError, match=r"node 'c' \(Conv\): its weights"):
        model.to_onnx()


@pytest.mark.parametrize(
    ("inputs", "outputs", "more", "is_folded"),
    [
        ("", "", "", True),
        ("", ", c", "", False),
        ("", ", z", "z = Neg(c)", False),
        (", float[2] v", "", "", False),
    ],
)
def test_batch_normalization_is_folded_only_into_a_private_conv(inputs, outputs, more, is_folded):
    model = loaded(f"""g (float[n, 1, 4] x {inputs}) => (y {outputs})
        <float[2, 1, 2] w = {{1, 2, 3, -4}}, float[2] s = {{2, -1}}, float[2] v = {{1, 3}}> {{
        c = Conv(x, w, s) y = BatchNormalization<epsilon=0.1>(c, s, v, v, v) {more} }}""")
    optimized, feeds = model.to_onnx(optimize=True), {"x": floats(3, 1, 4)}
    assert ("BatchNormalization" not in op_names(optimized)) == is_folded
    assert_all_close(in_onnxruntime(optimized, feeds), model.run(feeds).values(), atol=1e-5)


def test_weights_that_changed_on_disk_are_not_saved(tmp_path):
    source = parsed("g () => (y) { y = Neg(w) }")
    source.graph.initializer.append(onnx.numpy_helper.from_array(floats(5_000_000), "w"))
    onnx.save(source, tmp_path / "m.onnx")
    model = graphrun.load(tmp_path / "m.onnx")
    (tmp_path / "m.onnx").write_bytes(b"")
    for use in (model.run, model.to_onnx, lambda: model.save(tmp_path / "new.json")):
        with pytest.raises(graphrun.GraphrunError, match="written over"):
            use()


def convert(tmp_path, text, *options):
    onnx.save(parsed(text), tmp_path / "source.onnx")
    paths = [str(tmp_path / name) for name in ("source.onnx", "target.onnx")]
    return CliRunner().invoke(main, ["convert", *paths, *options])


def test_convert_folds_constants_at_the_opset_asked_for(tmp_path):
    text = "g (float[2] x) => (y) <float c = {3}> { a = Neg(c) b = Identity(x) y = Mul(a, b) }"
    assert convert(tmp_path, text, "--opset", "17", "--optimize").exit_code == 0
    written = onnx.load(tmp_path / "target.onnx")
    assert (op_names(written), written.opset_import[0].version) == (["Mul"], 17)


@pytest.mark.parametrize(("opset", "cause"), [("13", "node 'y'"), ("99", "no opset 99")])
def test_a_failed_conversion_leaves_the_target_alone(tmp_path, opset, cause):
    (tmp_path / "target.onnx").write_text("precious")
    result = convert(tmp_path, "g (int32[2] x) => (y) { y = BitwiseNot(x) }", "--opset", opset)
    assert (result.exit_code, cause in result.stderr) == (2, True)
    assert (tmp_path / "target.onnx").read_text() == "precious"


@pytest.mark.parametrize("output", ["y", "float[n, 3, 1] y"])
def test_a_size_that_the_checker_gets_wrong_is_left_open(output):
    pool = "MaxPool<kernel_shape=[3], strides=[3], pads=[1, 1], ceil_mode=1>"
    exported = loaded(f"g (float[n, 3, 2] x) => ({output}) {{ y = {pool}(x) }}").to_onnx()
    assert not exported.graph.output[0].type.tensor_type.shape.dim[2].HasField("dim_value")
    x = floats(2, 3, 2)
    assert_all_close(in_onnxruntime(exported, {"x": x}), [x.max(2, keepdims=True)])


STEP = "{ c2 = Identity(c) s2 = Add(s, k) }"
ODD_FILES = {
    "a weight that IR 3 lists among a body's inputs": f"""<ir_version: 3, opset_import: ["": 8]>
        g (float[3] x, int64 n, bool go) => (float[3] y) {{ y = Loop(n, go, x) <body =
        b (int64 i, bool c, float[3] s, float[3] k) => (bool c2, float[3] s2)
        <float[3] k = {{4, 5, 6}}> {STEP}> }}""",
    "a stale shape beside a loop": f"""<ir_version: 8, opset_import: ["": 17]>
        g (float[3] x, int64 n, bool go) => (float[3] y) <float[1] k> {{ k = Neg(x)
        y = Loop(n, go, x) <body = b (int64 i, bool c, float[3] s) => (bool c2, float[3] s2)
        {STEP}> }}""",
    "a loop whose body declares nothing": f"""<ir_version: 8, opset_import: ["": 17]>
        g (float[3] x, int64 n, bool go) => (float[3] y) {{ k = Neg(x)
        y = Loop(n, go, x) <body = b (i, c, s) => (c2, s2) {STEP}> }}""",
    "an output declared with another dtype": """<ir_version: 8, opset_import: ["": 17]>
        g (float[3] x, int64 n, bool go) => (float y) { y = Identity(n) }""",
    "a function body that is typed for float32": """<ir_version: 8, opset_import: ["": 19]>
        g (float[3] x, int64 n, bool go) => (float16[3] y) { h = Cast<to=10>(x)
        y = MeanVarianceNormalization<axes=[0]>(h) }""",
}


@pytest.mark.parametrize("suffix", ["", ".onnx"])
@pytest.mark.parametrize("oddity", ODD_FILES)
def test_what_runs_converts_to_a_file_that_onnxruntime_runs(oddity, suffix, tmp_path):
    model = graphrun.load(onnx.parser.parse_model(ODD_FILES[oddity]), engine="numpy")
    feeds = {"x": floats(3), "n": np.array(2), "go": np.array(True)}
    if suffix:
        model.save(converted := str(tmp_path / f"converted{suffix}"))
    else:
        converted = model.to_onnx()
    assert_all_close(in_onnxruntime(converted, feeds), model.run(feeds).values(), 2e-3)


def test_onnxruntimes_own_ops_can_stay():
    model = loaded(
        """g (float[2, 3] x) => (y) <float[3] w = {1, 2, 3}> { a = com.microsoft.Gelu(x)
        b = libnd4j.mergeadd(a, a) y = SimplifiedLayerNormalization(b, w) }"""
    )
    kept = to_proto(exported(contents(model).program, portable=False))
    assert op_names(kept)[-1] == "SimplifiedLayerNormalization"
    assert {node.domain for node in kept.graph.node} == {"", "com.microsoft"}
    feeds = {"x": floats(2, 3)}
    theirs = onnxruntime.InferenceSession(kept.SerializeToString()).run(None, feeds)
    assert_all_close(theirs, model.run(feeds).values())
