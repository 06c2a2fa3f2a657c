"""Exports a PyTorch module with random weights, under which values neither fade nor blow up."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from sources import Feeds, Workload, exported
from torch import Tensor, nn
from torch.nn.utils import parametrize

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def configured(kind: Any, **settings: object) -> nn.Module:
    """A model of transformers, with its default configuration but for `settings`."""
    return kind(kind.config_class(**settings))


def draw_weights(layer: nn.Module) -> None:
    if parametrize.is_parametrized(layer, "weight"):  # As for deployment: no weight norm.
        parametrize.remove_parametrizations(layer, "weight")
    if isinstance(layer, (nn.Linear, *CONVOLUTIONS, *TRANSPOSED)):
        fan_in = layer.weight.numel() / len(layer.weight)
        if isinstance(layer, TRANSPOSED):
            fan_in = layer.weight.numel() / layer.out_channels / math.prod(layer.stride)
        nn.init.normal_(layer.weight, std=1 / math.sqrt(fan_in))
    for parameter in layer.parameters(recurse=False):
        # The exporters drop or merge parameters that are all 0 or all 1.
        if (parameter == parameter.flatten()[0]).all():
            parameter += 0.1 * torch.randn(parameter.shape)


def fit_batch_norm(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """Give it statistics of its input's magnitude, as training would."""
    magnitude = float(inputs[0].square().mean().sqrt())
    nn.init.normal_(layer.running_mean, std=0.1 * magnitude)
    nn.init.uniform_(layer.running_var, 0.8 * magnitude**2, 1.2 * magnitude**2)
    nn.init.uniform_(layer.weight, 0.8, 1.2)


def untrained(
    module: nn.Module,
    feeds: Feeds,
    free: str | Mapping[str, str] = "",
    *,
    dynamo: bool = True,
    **settings: Any,
) -> Workload:
    """`free` is as for `exported`, but one text may stand for all the inputs."""
    with torch.no_grad():
        module.eval().apply(draw_weights)
        norms = [x for x in module.modules() if isinstance(x, nn.BatchNorm1d | nn.BatchNorm2d)]
        if hooks := [norm.register_forward_pre_hook(fit_batch_norm) for norm in norms]:
            module(**{name: torch.from_numpy(value) for name, value in feeds.items()})
        for hook in hooks:
            hook.remove()
    axes = dict.fromkeys(feeds, free) if isinstance(free, str) else free
    return exported(module, feeds, dynamo=dynamo, free=axes, **settings)
