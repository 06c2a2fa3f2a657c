"""Models that classify or embed a whole picture."""

import torch
import transformers as hf
from sources import Workload, normal, pixels
from torch import Tensor, nn

from wide.layers import conv_bn, transformer_sizes
from wide.untrained import configured, untrained


class ShuffleUnit(nn.Sequential):
    """Convolves half of the channels, and interleaves them with the other half."""

    def __init__(self, half: int) -> None:
        depthwise = conv_bn(half, half, 3, nn.Identity, groups=half)
        before, after = (conv_bn(half, half, 1, nn.ReLU) for _ in range(2))
        super().__init__(before, depthwise, after)

    def forward(self, x: Tensor) -> Tensor:
        left, right = x.chunk(2, 1)
        groups = torch.cat([left, super().forward(right)], 1).unflatten(1, (2, -1))
        return groups.transpose(1, 2).flatten(1, 2)


def shufflenet() -> Workload:
    net, width = nn.Sequential(conv_bn(3, 24, 3, nn.Hardswish, stride=2), nn.MaxPool2d(3, 2, 1)), 24
    for wider in (116, 232, 464):
        net.append(conv_bn(width, width, 3, stride=2, groups=width))
        net.append(conv_bn(width, wider, 1, nn.Hardswish))
        net.extend(ShuffleUnit(wider // 2) for _ in range(3))
        width = wider
    net.extend([conv_bn(width, 1024), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1024, 1000)])
    return untrained(net, {"input": normal(1, 3, 224, 224)}, "batch")


def convnext_v2() -> Workload:
    module = configured(hf.ConvNextV2ForImageClassification, num_labels=1000, depths=[1, 1, 3, 1])
    return untrained(module, pixels(), "batch")


def swin_v2() -> Workload:
    config = hf.Swinv2Config(num_labels=1000, depths=[2, 2, 1, 1], image_size=256, window_size=8)
    return untrained(hf.Swinv2ForImageClassification(config), pixels(side=256))


def siglip() -> Workload:
    sizes = transformer_sizes(layers=2, width=768, heads=12, mlp=3072)
    return untrained(configured(hf.SiglipVisionModel, **sizes), pixels(), output="pooler_output")
