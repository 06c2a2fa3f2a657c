"""What the user says about input files that the files themselves do not tell."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from graphrun.errors import GraphrunError, listing, require

# One number for all channels, or one for each.
PerChannel: TypeAlias = float | Sequence[float]

# The values of a black and of a white pixel.
_PIXEL_RANGES = {"0..1": (0, 1), "-1..1": (-1, 1), "0..255": (0, 255), "imagenet": (0, 1)}
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class PixelScaling:
    """Pixels are mapped to `black`..`white`, and then become `(value - mean) / std`."""

    black: float
    white: float
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, normalize: Any, mean: Any, std: Any) -> "PixelScaling | None":
        """Check the user's `normalize`, `mean` and `std`. Gives None if none of them is given."""
        if normalize is None and mean is None and std is None:
            return None
        require(
            normalize is None or (isinstance(normalize, str) and normalize in _PIXEL_RANGES),
            f"--normalize must be one of {listing(_PIXEL_RANGES)}, not {normalize!r}.",
        )
        if normalize == "imagenet":
            require(
                mean is None and std is None,
                "--normalize imagenet has its own mean and std. Leave out it, or --mean and --std.",
            )
            mean, std = _IMAGENET_MEAN, _IMAGENET_STD
        means, stds = _numbers("--mean", mean, 0), _numbers("--std", std, 1)
        require(min(stds) > 0, f"--std must be greater than 0, not {std!r}.")
        if normalize is None:
            require(
                mean is not None and std is not None,
                "give both --mean and --std, or add --normalize to say the pixels' range.",
            )
            require(
                max(*means, *stds) <= 1,
                "--mean and --std apply to pixels from 0 to 1, but one of them is greater than 1. "
                "For pixels from 0 to 255, add --normalize 0..255.",
            )
        return cls(*_PIXEL_RANGES[normalize or "0..1"], means, stds)


def _numbers(flag: str, given: Any, default: float) -> tuple[float, ...]:
    given = default if given is None else given
    try:
        items: Any = given.split(",") if isinstance(given, str) else given
        numbers = tuple(float(item) for item in (items if hasattr(items, "__len__") else [items]))
    except (TypeError, ValueError):
        numbers = ()
    if not numbers or not all(map(math.isfinite, numbers)):
        raise GraphrunError(
            f"{flag} must be a number, or one for each channel as in 0.48,0.46,0.41, not {given!r}."
        )
    return numbers


@dataclass(frozen=True)
class ReadOptions:
    """How to read input files. None means that the user has not said.

    `header` is whether a table's first row names its columns, `decimal` is "." or ",", and
    `blank_lines` is "skip" or "missing".
    """

    encoding: str | None = None
    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    blank_lines: str | None = None
    scaling: PixelScaling | None = None

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Use these options for each input file that the enclosed code reads."""
        token = _options.set(self)
        try:
            yield
        finally:
            _options.reset(token)


_DEFAULTS = ReadOptions()
_options: ContextVar[ReadOptions] = ContextVar("read options", default=_DEFAULTS)


def read_options() -> ReadOptions:
    """The options that are in force."""
    return _options.get()


def scaling_images(
    normalize: str | None, mean: PerChannel | None, std: PerChannel | None
) -> AbstractContextManager[None]:
    """Scale the images that the enclosed code reads. With three Nones, nothing changes."""
    options = read_options()
    scaling = PixelScaling.of(normalize, mean, std) or options.scaling
    return replace(options, scaling=scaling).applied()
