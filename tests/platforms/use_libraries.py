"""Run what `libraries.py` has compiled, on its platform: use_libraries.py FOLDER"""

import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import numpy as np


def check(folder):
    """Gives the CPU level that ran."""
    library, cases = import_module(folder.name), dict(np.load(folder / "cases.npz"))
    numbers = sorted({key.split()[0] for key in cases}) * 2
    with library.load(threads=3) as model, ThreadPoolExecutor(2) as pool:
        results = pool.map(model.run, [{"x": cases[f"{at} x"]} for at in numbers])
        for at, outputs in zip(numbers, results, strict=True):
            for name in model.outputs:
                expected = cases[f"{at} {name}"]
                bound = 1e-4 * np.abs(expected).max()
                np.testing.assert_allclose(outputs[name], expected, 0, bound, strict=True)
        with np.testing.assert_raises_regex(library.Error, "input 'x': it must be float32"):
            model.run({"x": np.zeros([2] * len(model.inputs["x"].shape))})
    # Windows lets nobody write to a file that is mapped, so this also shows that it was closed.
    weights = folder / f"{folder.name}.weights"
    whole = weights.read_bytes()
    try:
        weights.write_bytes(whole[:-1] + b"!")
        with np.testing.assert_raises_regex(library.Error, "checksum differs"):
            library.load()
    finally:
        weights.write_bytes(whole)
    return model.cpu_level


def main(parent):
    sys.path.insert(0, parent)
    folders = sorted(path.parent for path in Path(parent).glob("*/cases.npz"))
    assert folders
    print(f"Libraries on {platform.system()}, {platform.machine()}")
    for folder in folders:
        print(f"  {folder.name}: {check(folder)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
