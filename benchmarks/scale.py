"""CPU time and peak memory of each command, on very long, very wide and very heavy models.

    python benchmarks/scale.py [nodes | weights] [WORD]

With WORD, only the commands whose name holds it. Each command is a process of its own, and its
time includes that of onnxruntime's process in `validate`. `weights` needs 10 GB of free disk.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

NODE_COUNT = 100_000
LAYERS, WIDTH = 45, 4096
COMMANDS = {
    "inspect": "-m graphrun inspect model.onnx",
    "load": "-c __import__('graphrun').load('model.onnx')",
    "run, numpy": "-m graphrun run model.onnx --random --engine numpy",
    "run, compiled": "-m graphrun run model.onnx --random --engine compiled",
    "convert to ONNX": "-m graphrun convert model.onnx copy.onnx --opset 23 --optimize",
    "convert to JSON": "-m graphrun convert model.onnx copy.json",
    "validate": "-m graphrun validate model.onnx --samples 1",
}

# An op, its inputs and its output.
Line = tuple[str, list[str], str]


class Usage(NamedTuple):
    seconds: float
    peak_bytes: int


def chain(count: int) -> Iterator[Line]:
    """Each node reads the one before it."""
    steps = [("MatMul", ["w0"]), ("Add", ["x"]), ("Tanh", []), ("Softmax", [])]
    last = "x"
    for at in range(count):
        op, others = steps[at % len(steps)]
        yield op, [last, *others], f"v{at}"
        last = f"v{at}"


def wide(count: int) -> Iterator[Line]:
    """Branches of four nodes, all different and all alive until one node joins them."""
    ends = [f"end{at}" for at in range(count // 4)]
    for at, end in enumerate(ends):
        yield "Add", ["x", f"number{at}"], f"a{at}"
        yield "MatMul", [f"a{at}", "w0"], f"b{at}"
        yield "Tanh", [f"b{at}"], f"c{at}"
        yield "Softmax", [f"c{at}"], end
    yield "Concat", ends, "y"


def heavy(count: int) -> Iterator[Line]:
    for at in range(count):
        yield "MatMul", [f"v{at - 1}" if at else "x", f"w{at}"], f"product{at}"
        yield "Tanh", [f"product{at}"], f"v{at}"


def write_model(
    folder: Path, form: Callable[[int], Iterator[Line]], count: int, width: int
) -> None:
    """The values called w0, w1, ... are square matrices, in a file of external data."""
    import numpy as np
    from onnx import TensorProto, helper, numpy_helper

    rng, lines, tensors = np.random.default_rng(0), list(form(count)), []
    with (folder / "weights").open("wb") as file:
        for name in dict.fromkeys(name for _, inputs, _ in lines for name in inputs):
            if name.startswith("number"):
                tensors.append(numpy_helper.from_array(rng.random((), np.float32), name))
            elif name.startswith("w"):
                matrix = (rng.random((width, width), np.float32) - 0.5) * (12 / width) ** 0.5
                tensor = TensorProto(name=name, dims=matrix.shape, data_type=TensorProto.FLOAT)
                tensor.data_location = TensorProto.EXTERNAL
                place = {"location": "weights", "offset": file.tell(), "length": matrix.nbytes}
                for key, value in place.items():
                    tensor.external_data.add(key=key, value=str(value))
                file.write(matrix)
                tensors.append(tensor)
    nodes = [
        helper.make_node(op, inputs, [output], **({"axis": 0} if op == "Concat" else {}))
        for op, inputs, output in lines
    ]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, width])
    y = helper.make_tensor_value_info(lines[-1][2], TensorProto.FLOAT, [None, width])
    graph = helper.make_graph(nodes, form.__name__, [x], [y], tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    (folder / "model.onnx").write_bytes(model.SerializeToString())


def usage(command: str, folder: Path) -> Usage:
    arguments = [sys.executable, *command.split()]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(arguments, cwd=folder, stdout=log, stderr=log)
        _, status, used = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{command} failed: {log.read().decode()[-2000:]}")
    for copy in folder.glob("copy*"):
        copy.unlink()
    unit = 1 if sys.platform == "darwin" else 1024
    return Usage(used.ru_utime + used.ru_stime, used.ru_maxrss * unit)


def measured(word: str, *model: object) -> dict[str, Usage]:
    with tempfile.TemporaryDirectory() as folder:
        # In another process, as a child's peak memory starts from that of its parent.
        writer = multiprocessing.Process(target=write_model, args=(Path(folder), *model))
        writer.start()
        writer.join()
        return {name: usage(line, Path(folder)) for name, line in COMMANDS.items() if word in name}


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    row("---", *["---:"] * (len(cells) - 1))


def show_nodes(word: str) -> None:
    for form in (chain, wide):
        heading(f"{form.__name__.title()}, {NODE_COUNT:,} nodes", "CPU time", "Peak")
        for name, (seconds, peak) in measured(word, form, NODE_COUNT, 8).items():
            row(name, f"{seconds:.1f} s", f"{peak / 1e6:.0f} MB")


def show_weights(word: str) -> None:
    size = LAYERS * WIDTH * WIDTH * 4
    heading(f"{size / 1e9:.1f} GB of weights", "CPU time", "Peak", "Peak over weights")
    for name, (seconds, peak) in measured(word, heavy, LAYERS, WIDTH).items():
        row(name, f"{seconds:.1f} s", f"{peak / 1e6:.0f} MB", f"{peak / size:.2f}")


if __name__ == "__main__":
    part, word = [*sys.argv[1:], "", ""][:2]
    if part != "weights":
        show_nodes(word)
    if part != "nodes":
        show_weights(word)
