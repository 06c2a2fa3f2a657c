"""Answer pickled requests until the input closes. Only built-in types and arrays cross the pipe."""

import marshal
import os
import pickle
import sys
from functools import lru_cache
from types import ModuleType
from typing import Any

_SHARED_UP_TO = 1 << 16


def serve() -> None:
    # Whatever the runtime prints must not end up among the answers.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    code, providers = pickle.load(sys.stdin.buffer)
    runtime = ModuleType("runtime")
    exec(marshal.loads(code), vars(runtime))

    def load(model: bytes | str, options: tuple[Any, ...]) -> Any:
        return runtime.load(model, options, providers)

    load_once = lru_cache(maxsize=256)(load)
    load_whole_model = lru_cache(maxsize=2)(load)

    def answer(
        model: bytes | str, options: tuple[Any, ...], runs: list[dict[str, Any]], keep: bool = False
    ) -> Any:
        """For each run, its outputs or its error's text. If loading fails, that error's text."""
        is_small = isinstance(model, bytes) and len(model) <= _SHARED_UP_TO and bool(runs)
        run = _tried(load_whole_model if keep else load_once if is_small else load, model, options)
        return run if isinstance(run, str) else [_tried(run, feeds) for feeds in runs]

    request, reply = None, runtime.VERSION
    while True:
        pickle.dump(reply, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()
        # Not before: in onnxruntime 1.24, an input given back as an output is an unowned view.
        del request, reply
        try:
            request = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        reply = answer(*request)


def _tried(function: Any, *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        return str(error)


if __name__ == "__main__":
    serve()
