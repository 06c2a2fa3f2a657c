"""Writes cases.tar.xz: `python -m tests.importers.pytorch.save_cases`. This needs torch.

It keeps one of PyTorch's own samples for each op, and adds the cases of spellings.py and
programs.py. The case of save_torchvision_case.py is kept as it is.
"""

import random
from pathlib import Path

import torch

from graphrun import GraphrunError
from graphrun.importers.pytorch.ops import TABLE
from tests.importers import checks
from tests.importers.pytorch import opinfo, programs, spellings
from tests.importers.stored import read_cases, write_cases

ARCHIVE = Path(__file__).with_name("cases.tar.xz")


def sampled_cases(wanted):
    """Cases that check any of the `wanted` ops, which are then taken off that set."""
    for name, op in opinfo.OPS.items():
        samples = [x for x in opinfo.samples_of(op) if _is_worth_storing(x)]
        random.Random(name).shuffle(samples)
        if case := _first_that_imports(name, op, samples[:4]):
            checked = wanted - set(checks.unchecked_ops(TABLE, [case], wanted))
            wanted -= checked
            yield from [case] * bool(checked)


def _is_worth_storing(sample):
    tensors = [x for x in (sample.input, *sample.args) if torch.is_tensor(x)]
    return all(0 < x.numel() < 300 for x in tensors) and all(x.numel() > 1 for x in tensors[:1])


def _first_that_imports(name, function, samples):
    for sample in samples:
        try:
            case = opinfo.packed_case(name, function, [sample])
        except Exception:
            continue
        try:
            checks.load(case)
        except GraphrunError:
            continue
        return case
    return None


def main():
    opinfo.quieten()
    torch.set_num_threads(1)
    wanted = set(TABLE.functions)
    cases = [*sampled_cases(wanted), *spellings.cases(), *programs.cases()]
    cases += (x for x in read_cases(ARCHIVE) if x.name == "torchvision")
    write_cases(ARCHIVE, cases)
    print(f"{len(cases)} cases. Unchecked: {checks.unchecked_ops(TABLE, cases, wanted)}")


if __name__ == "__main__":
    main()
