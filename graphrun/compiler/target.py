"""What a program is compiled for."""

from typing import NamedTuple

from graphrun.kernels.cpu import Cpu


class Target(NamedTuple):
    cpu: Cpu
    exact: bool = False
    # A CPU with vectors at least as wide, whose packed weights this program shares, byte for byte.
    packed_for: Cpu | None = None
