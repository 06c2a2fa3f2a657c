"""Cases from functions and modules, with the outputs that PyTorch gives. This needs torch."""

import copy
import io
import json
import zipfile

import torch
from torch.utils import _pytree as trees

from tests.importers.stored import Case


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def case_of(name, module, *samples, free=False, core=False, names=None, **settings):
    """`samples` are tuples of inputs. With `free`, sizes stay free where the export allows it.

    `core` decomposes the program to Core ATen. `names` replaces the names `output_N`.
    """
    module = module if isinstance(module, torch.nn.Module) else Function(module)
    example, shapes = tuple(x.clone() for x in samples[0]), torch.export.ShapesCollection()
    for x in example if free else ():
        shapes[x] = [torch.export.Dim.AUTO] * x.ndim
    program = torch.export.export(copy.deepcopy(module), example, dynamic_shapes=shapes or None)
    program = program.run_decompositions() if core else program
    pairs = []
    for sample in samples:
        with torch.no_grad():
            results = trees.tree_leaves(module(*(x.clone() for x in sample)))
        if program.range_constraints and not free:  # A few of PyTorch's own bounds are wrong.
            program.module()(*(x.clone() for x in sample))
        keys = names or [f"output_{at}" for at in range(len(results))]
        inputs = zip(program.graph_signature.user_inputs, sample, strict=True)
        pairs.append((_arrays(inputs), _arrays(zip(keys, results, strict=True))))
    return Case(name, saved(program), pairs, **settings)


def _arrays(pairs):
    return {name: torch.as_tensor(x).detach().resolve_neg().numpy().copy() for name, x in pairs}


def saved(program):
    """The program's .pt2, without the example inputs and the stack traces with their paths."""
    torch.export.save(program, whole := io.BytesIO())
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(lean := io.BytesIO(), "w") as target:
        for name in source.namelist():
            data = source.read(name)
            if name.endswith("models/model.json"):
                data = json.dumps(json.loads(data, object_hook=_without_traces))
            if "sample_inputs" not in name and "/.data/" not in name:
                target.writestr(zipfile.ZipInfo(name), data)
    return lean.getvalue()


def _without_traces(fields):
    return {k: x for k, x in fields.items() if k not in ("stack_trace", "from_node", "torch_fn")}
