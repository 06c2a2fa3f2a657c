"""A compiled library, through its `__init__.py`."""

import gc
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import graphrun
from graphrun.kernels.cpu import host_levels
from graphrun.library.weights_file import CHUNK_BYTES
from tests.importers.trees import test_float64 as trees
from tests.library.support import (
    LEVEL,
    assert_close,
    built,
    imported,
    lookup_feeds,
    lookup_model,
    scaling_model,
)
from tests.validation.graphs import model, normal

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
with_avx512 = pytest.mark.skipif("avx512" not in host_levels(), reason="it needs both levels")


@pytest.fixture(scope="module")
def reference():
    return graphrun.load(lookup_model(), engine="numpy")


@pytest.mark.parametrize("level", [x for x in host_levels() if x != "sse"])
def test_each_level_takes_all_sizes(lookup, reference, level, monkeypatch):
    monkeypatch.setenv("GRAPHRUN_CPU", level)
    with imported(lookup).load(threads=2) as library:
        assert library.cpu_level == (level.removesuffix("-vnni") if "avx" in level else "neon")
        for sizes in [(1, 1), (0, 4), (3, 0), (1, 300), (7, 33)]:
            assert_close(library.run(lookup_feeds(*sizes)), reference.run(lookup_feeds(*sizes)))


@pytest.mark.skipif(LEVEL != "avx2", reason="it is about x86-64")
def test_a_cpu_that_lacks_a_feature_gets_a_message(lookup, monkeypatch):
    monkeypatch.setenv("GRAPHRUN_CPU", "sse")
    library = imported(lookup)
    with pytest.raises(library.Error, match=r"needs a CPU with AVX2.*--cpu sse") as raised:
        library.load()
    assert raised.value.status == 2


@with_avx512
def test_the_levels_share_one_copy_of_the_weights(lookup):
    weights = sum(len(each.raw_data) for each in lookup_model().graph.initializer)
    assert weights < (lookup / "lookup.weights").stat().st_size < weights + 48 * 200 * 2


def test_it_needs_only_numpy(lookup):
    script = """
import sys, numpy
before = set(sys.modules)
import lookup
print(lookup.load().run({"ids": [[1]], "bias": [[[0] * 48]], "count": [1]})["ones"])
print({x.partition(".")[0] for x in sys.modules.keys() - before} - sys.stdlib_module_names)
"""
    printed = subprocess.check_output([sys.executable, "-Bc", script], cwd=lookup.parent, text=True)
    assert printed == "[[1.]]\n{'lookup'}\n"


def test_inputs_are_converted_where_nothing_is_lost(lookup, reference):
    feeds = lookup_feeds()
    odd = {"ids": np.asfortranarray(feeds["ids"], "i4"), "bias": feeds["bias"].astype(">f8")}
    assert_close(imported(lookup).load().run(odd | {"count": [3.0]}), reference.run(feeds))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"count": [1.5]}, "input 'count': it must be an array of int64, but that cannot hold 1.5"),
        ({"bias": np.full((2, 1, 48), 1e300)}, "cannot hold 1e"),
        ({"count": ["3"]}, "input 'count': .* it holds <U1"),
        ({"count": np.ma.array([3], mask=[True])}, "masked"),
        ({"count": [[3]]}, r"it must have rank 1, but its shape is \(1, 1\)"),
        ({"ids": np.zeros((2, 301), int)}, r"length=0..300\], but it is int64\[2, 301\]"),
        ({"ids": np.full((2, 3), -30_001)}, "'rows'.*-30001"),
        ({"idz": 1}, "there is no input 'idz'; the inputs are 'ids', 'bias', 'count'"),
        ({"bias": None}, "these inputs are missing: 'bias'"),
    ],
)
def test_a_bad_input_is_named_and_the_model_stays_usable(lookup, reference, changes, message):
    module = imported(lookup)
    library = module.load()
    with pytest.raises(module.Error, match=message):
        library.run({x: y for x, y in (lookup_feeds() | changes).items() if y is not None})
    assert_close(library.run(lookup_feeds()), reference.run(lookup_feeds()))


def test_threads_share_a_model(lookup, reference):
    library, feeds = imported(lookup).load(threads=2), [lookup_feeds(3, n) for n in range(60, 100)]
    with ThreadPoolExecutor(4) as pool:
        for result, each in zip(pool.map(library.run, feeds), feeds, strict=True):
            assert_close(result, reference.run(each))


@on_linux
def test_closing_gives_back_threads_and_weights_but_not_outputs(lookup, reference):
    def held():
        maps = Path("/proc/self/maps").read_text()
        return len(list(Path("/proc/self/task").iterdir())), maps.count("lookup.weights")

    gc.collect()
    module, (threads, mappings) = imported(lookup), held()
    library = module.load(threads=4)
    outputs = library.run(feeds := lookup_feeds(8, 200))
    assert held() == (threads + 3, mappings + 1)
    library.close()
    assert held() == (threads, mappings)
    assert_close(outputs, reference.run(feeds))
    with pytest.raises(module.Error, match="the model is closed"):
        library.run(feeds)


@on_linux
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_run_and_close_the_model(lookup):
    library, feeds = imported(lookup).load(threads=3), lookup_feeds(8, 200)
    expected = library.run(feeds)["scores"]
    if not (child := os.fork()):
        try:
            is_equal = np.array_equal(library.run(feeds)["scores"], expected)
            library.close()
            os._exit(not is_equal)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_any_damage_to_the_weights_is_refused(lookup, tmp_path):
    module = imported(shutil.copytree(lookup, tmp_path / "lookup"))
    path = tmp_path / "lookup" / "lookup.weights"
    size = len(whole := path.read_bytes())
    last = size - size % CHUNK_BYTES
    with path.open("r+b", buffering=0) as file:
        for at in [*range(0, size, CHUNK_BYTES // 4), *range(last, size, (size - last) // 4), -1]:
            os.pwrite(file.fileno(), bytes([whole[at] ^ 1]), at % size)
            with pytest.raises(module.Error, match=r"lookup\.weights' are damaged.*checksum"):
                module.load()
            os.pwrite(file.fileno(), bytes([whole[at]]), at % size)
        module.load().close()
        file.truncate(size - 1)
    with pytest.raises(module.Error, match=f"they have {size - 1} bytes, not {size}"):
        module.load()


def test_libraries_of_one_name_and_one_path_live_side_by_side(tmp_path):
    models = []
    for factor, parent in [(2, "a"), (3, "b"), (4, "a")]:
        graphrun.compile(scaling_model(factor), tmp_path / parent / "scale", cpu=LEVEL)
        models.append(imported(tmp_path / parent / "scale").load())
    assert [each.run({"x": [1]})["y"].item() for each in models] == [2, 3, 4]
    shutil.copy(tmp_path / "b/scale/__init__.py", tmp_path / "a/scale")
    with pytest.raises(Exception, match="is from another compile"):
        imported(tmp_path / "a/scale").load()


def test_state_is_an_optional_input_and_other_optional_inputs_are_constants(tmp_path):
    proto = model(
        """g (float[2] total, float[2] step, float[2] x)
                => (float[2] "total.next") {
            scaled = Mul(x, step)
            "total.next" = Add(total, scaled)
        }""",
        total=np.float32([10, 20]),
        step=np.float32([1, 2]),
    )
    graphrun.compile(proto, tmp_path / "counter", cpu=LEVEL)
    library = imported(tmp_path / "counter").load()
    assert list(library.inputs) == ["x", "total"]
    first = library.run({"x": [1, 1]})
    second = library.run({"x": [1, 1], "total": first["total.next"]})
    assert (first["total.next"].tolist(), second["total.next"].tolist()) == ([11, 22], [12, 24])
    example = built(tmp_path / "counter", tmp_path / "counter/example.c", tmp_path / "example")
    assert subprocess.check_output([example], text=True) == "total.next [2]: 10 20\n"


def test_random_numbers_are_new_in_each_run_unless_their_node_has_a_seed(tmp_path):
    proto = model("""g () => (float[4] first, float[4] second, float[4] seeded) {
        first = RandomUniform <shape = [4]> ()
        second = RandomUniform <shape = [4]> ()
        seeded = RandomUniform <shape = [4], seed = 3.0> ()
    }""")
    graphrun.compile(proto, tmp_path / "free", cpu=LEVEL)  # `free_model` is a name in C too.
    runs = [each.run() for each in [imported(tmp_path / "free").load() for _ in range(2)] * 2]
    assert len({each[name].tobytes() for each in runs for name in ("first", "second")}) == 8
    assert len({each["seeded"].tobytes() for each in runs}) == 1


def test_a_branch_that_no_sample_takes_has_code_and_winograd_s_weights_are_not_stored(tmp_path):
    proto = model(
        """g (float[1, 64, 24, 24] x) => (float[1, 64, 24, 24] y) {
            peak = ReduceMax <keepdims = 0> (x)
            is_rare = Greater(peak, limit)
            y = If(is_rare) <
                then_branch = rare () => (float[1, 64, 24, 24] a) {
                    a = Conv <pads = [1, 1, 1, 1]> (x, w)
                },
                else_branch = usual () => (float[1, 64, 24, 24] b) { b = Neg(x) }
            >
        }""",
        w=(weights := normal(64, 64, 3, 3, scale=0.001)),
        limit=np.float32(9),
    )
    graphrun.compile(proto, tmp_path / "branches", cpu=LEVEL)
    feeds = {"x": normal(1, 64, 24, 24, scale=4)}
    expected = graphrun.load(proto, engine="numpy").run(feeds)
    assert_close(imported(tmp_path / "branches").load().run(feeds), expected)
    assert (tmp_path / "branches/branches.weights").stat().st_size < 1.1 * weights.nbytes


@on_linux
def test_the_weights_that_winograd_has_transformed_are_not_kept_resident(tmp_path):
    text = """g (float[1, 512, 12, 12] x) => (float[1, 512, 10, 10] y) { y = Conv(x, w) }"""
    proto = model(text, w=(weights := normal(512, 512, 3, 3, scale=0.01)))
    graphrun.compile(proto, tmp_path / "wide", cpu=LEVEL)
    library, x = imported(tmp_path / "wide").load(), normal(1, 512, 12, 12)

    def resident_bytes():
        pattern = re.escape(str(tmp_path)) + r"/wide/wide\.weights\n.*?Rss: +(\d+)"
        return 1024 * sum(map(int, re.findall(pattern, Path("/proc/self/smaps").read_text(), re.S)))

    assert resident_bytes() > 0.8 * weights.nbytes
    library.run({"x": x})
    assert resident_bytes() < 0.3 * weights.nbytes
    x[0, :, 0, 0] *= 1e9  # This patch needs the weights as they were.
    expected = graphrun.load(proto, engine="numpy").run({"x": x})["y"]
    np.testing.assert_allclose(library.run({"x": x})["y"][..., 1:], expected[..., 1:], atol=1e-3)


def test_float64_is_not_rounded_across_lightgbm_s_thresholds(tmp_path):
    def run(folder, rows):
        return imported(tmp_path / folder).load().run({"input": rows})["prediction"][:, 0].tolist()

    graphrun.compile(trees.MODEL, tmp_path / "narrow", cpu=LEVEL)
    with pytest.raises(Exception, match=r"another branch.*--dtype input=float64"):
        run("narrow", trees.ROWS)
    assert run("narrow", [[0.0625, np.nan]]) == run("narrow", np.float32([[0.05, 0]])) == [7]
    double = graphrun.load(trees.MODEL, dtypes={"input": "float64"})
    graphrun.compile(double, tmp_path / "double", cpu=LEVEL)
    assert run("double", trees.ROWS) == trees.WANTED


def test_the_module_comes_with_bytecode_that_an_edit_overrides(lookup, tmp_path):
    def import_log():
        command = [sys.executable, "-Bvc", "import lookup"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr

    module = shutil.copytree(lookup, tmp_path / "lookup", copy_function=shutil.copy) / "__init__.py"
    assert f"code object from {module}" not in import_log()
    module.write_text(f"{module.read_text()}\n")
    assert f"code object from {module}" in import_log()
