"""The script that runs a new library, as its user would. A crash then ends only this process.

It reads a folder, CPU levels and feeds from standard input, and writes what each run gave.
"""

import ctypes
import os
import pickle
import sys
from importlib.util import module_from_spec, spec_from_file_location
from typing import Any

import numpy as np

# More than one, so that tasks are shared, and odd, so that the shares are unequal.
_THREADS = 3


def main() -> None:
    """Write the outputs, or the error's message, for each level and for each sample in turn."""
    path, levels, samples = pickle.load(sys.stdin.buffer)
    spec = spec_from_file_location("library", path)
    assert spec and spec.loader
    spec.loader.exec_module(library := module_from_spec(spec))
    for level in levels:
        os.environ["GRAPHRUN_CPU"] = level
        with library.load(threads=_THREADS) as model:
            model._library.function("python_fix_seeds", None)(model._handle.model)
            outputs: list[Any] = []
            for feeds in samples:
                fed_back = {x: _in_one_of(outputs, feeds[x]) for x in library._MODEL["caches"]}
                try:
                    outputs = list(model.run(feeds | fed_back).values())
                    pickle.dump(outputs, sys.stdout.buffer)
                except library.Error as error:
                    pickle.dump(str(error), sys.stdout.buffer)


def _in_one_of(outputs: list[Any], cache: Any) -> Any:
    """Take an output of a cache's shape, if there is one, and write the cache's values into it.

    The library then appends in place, but to the very values that the numpy engine had.
    """
    for at, output in enumerate(outputs):
        if cache.size and (output.shape, output.dtype) == (cache.shape, cache.dtype):
            whole = output if output.flags.writeable else output.base
            memory = (ctypes.c_char * whole.nbytes).from_address(whole.ctypes.data)
            np.ndarray(cache.shape, cache.dtype, memory, strides=output.strides)[...] = cache
            return outputs.pop(at)
    return cache


if __name__ == "__main__":
    main()
