"""The layers that several families of models share."""

from itertools import pairwise

from torch import Tensor, nn

Activation = type[nn.Module]


class Skip(nn.Sequential):
    """Layers with a residual connection around them."""

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def conv_bn(
    inputs: int, outputs: int, kernel: int = 1, then: Activation = nn.SiLU, **options: int
) -> nn.Module:
    """A padded convolution, a batch normalization and an activation."""
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False, **options)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), then())


def perceptron(*widths: int, between: Activation = nn.ReLU) -> nn.Module:
    """Linear layers, with no activation after the last."""
    layers = nn.Sequential(nn.Linear(*widths[:2]))
    for inputs, outputs in pairwise(widths[1:]):
        layers.extend([between(), nn.Linear(inputs, outputs)])
    return layers


def transformer_sizes(*, layers: int, width: int, heads: int, mlp: int) -> dict[str, int]:
    """The sizes, under the names that transformers' configurations give them."""
    names = "num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size"
    return dict(zip(names, (layers, width, heads, mlp), strict=True))
