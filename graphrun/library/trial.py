"""The script that runs a new library, as its user would. A crash then ends only this process.

It reads a folder, CPU levels and feeds from standard input, and writes what each run gave.
"""

import os
import pickle
import sys
from importlib.util import module_from_spec, spec_from_file_location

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
            for feeds in samples:
                try:
                    result: object = list(model.run(feeds).values())
                except library.Error as error:
                    result = str(error)
                pickle.dump(result, sys.stdout.buffer)


if __name__ == "__main__":
    main()
