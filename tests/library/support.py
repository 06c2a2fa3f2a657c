"""Small models, and ways to use a compiled folder as its users do."""

import shutil
import subprocess
from importlib.util import module_from_spec, spec_from_file_location

import numpy as np

from graphrun.kernels.cpu import host_levels
from tests.validation.graphs import model, normal

# One level is enough for most tests. Valgrind runs no AVX-512.
LEVEL = "avx2" if "avx2" in host_levels() else host_levels()[0]
ROWS = 30_000
VALGRIND = [
    *("valgrind", "--quiet", "--error-exitcode=9", "--fair-sched=yes"),
    *("--leak-check=full", "--show-leak-kinds=all", "--errors-for-leak-kinds=all"),
]


def lookup_model():
    """It has free sizes, an index, work for several threads, weights in several chunks, and an
    output whose size the caller picks."""
    return model(
        """g (int64[batch, length] ids, float[batch, 1, 48] bias, int64[1] count)
                => (float[batch, length, 200] scores, float[?, ?] ones) {
            rows = Gather(table, ids)
            sums = Add(rows, bias)
            product = MatMul(sums, w)
            scores = Tanh(product)
            sides = Concat <axis = 0> (count, count)
            ones = ConstantOfShape <value = float[1] {1}> (sides)
        }""",
        table=normal(ROWS, 48),
        w=normal(48, 200, seed=1, scale=0.1),
    )


def lookup_feeds(batch=2, length=5):
    ids = np.random.default_rng(batch + length).integers(ROWS, size=(batch, length))
    return {"ids": ids, "bias": normal(batch, 1, 48), "count": np.array([3])}


def scaling_model(factor=2.0):
    return model("g (float[n] x) => (float[n] y) { y = Mul(x, k) }", k=np.float32(factor))


def decoder_model():
    """Attention over two caches, whose rows differ in length."""
    return model(
        """g (float[batch, 2, count, 8] x, float[batch, 2, past, 8] keys,
              float[batch, 2, past, 3] values)
                => (float[batch, 2, count, 3] y, float[batch, 2, ?, 8] all_keys,
                    float[batch, 2, ?, 3] all_values) {
            all_keys = Concat <axis = 2> (keys, x)
            new_values = MatMul(x, w)
            all_values = Concat <axis = 2> (values, new_values)
            across = Transpose <perm = [0, 1, 3, 2]> (all_keys)
            scores = MatMul(x, across)
            shares = Softmax(scores)
            y = MatMul(shares, all_values)
        }""",
        w=normal(8, 3),
    )


def imported(folder):
    spec = spec_from_file_location(folder.name, folder / "__init__.py")
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


def built(folder, source, program, *flags):
    """Build a C program against a library, with every warning as an error."""
    name = next(folder.glob("*.h")).stem
    warnings = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
    linking = [f"-I{folder}", f"-L{folder}", f"-l{name}", f"-Wl,-rpath,{folder}", "-pthread"]
    subprocess.run(["cc", *warnings, *flags, source, *linking, "-o", program], check=True)
    return program


def checked_output(folder, source, tmp_path):
    """Build and run a program under valgrind or, where there is none, AddressSanitizer."""
    checker = VALGRIND if shutil.which("valgrind") else []
    program = built(folder, source, tmp_path / "program", *["-fsanitize=address"] * (not checker))
    environment = {"ASAN_OPTIONS": "allocator_may_return_null=1"} if not checker else None
    done = subprocess.run([*checker, program], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_close(actual, expected):
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        np.testing.assert_allclose(actual[name], wanted, 1e-4, 1e-5, strict=True)
