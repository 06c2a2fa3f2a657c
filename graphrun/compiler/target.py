"""What a program is compiled for."""

from typing import NamedTuple

from graphrun.kernels.cpu import Cpu


class Target(NamedTuple):
    cpu: Cpu
    threads: int
    exact: bool = False
