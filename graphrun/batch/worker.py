"""A local worker process: it answers pickled jobs until its input closes."""

import os
import pickle
import sys
from contextlib import suppress
from typing import BinaryIO

from graphrun.batch.task import Runner
from graphrun.errors import GraphrunError
from graphrun.ops.plugins import load_plugin


def serve(requests: BinaryIO, answers: BinaryIO) -> None:
    def answer(reply: str | None) -> None:
        answers.write(pickle.dumps(reply))

    setup, threads = pickle.load(requests)
    try:
        for path in setup.plugins:
            load_plugin(path)
        runner = Runner(setup, threads)
    except GraphrunError as error:
        answer(str(error))
        return
    del setup
    answer(None)
    while True:
        answer(runner.run(pickle.load(requests)))


if __name__ == "__main__":
    # Whatever a plugin prints must not end up among the answers.
    pipe = os.fdopen(os.dup(sys.stdout.fileno()), "wb", buffering=0)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):  # The batch has ended.
        serve(sys.stdin.buffer, pipe)
