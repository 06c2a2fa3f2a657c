"""Small PyTorch modules, and how the tests export and validate them."""

import io
from unittest.mock import patch

import pytest

import graphrun
from graphrun.validation.references import process

torch = pytest.importorskip("torch")
nn = torch.nn
torch.set_num_threads(1)  # On modules this small, more threads only spin.

both_exporters = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])


class Block(nn.Module):
    """With a BatchNorm to fold, ops in place, and a module that is called twice."""

    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(4, 4, 3, padding=1, bias=False) for _ in range(2))
        self.bn1, self.bn2 = nn.BatchNorm2d(4), nn.BatchNorm2d(4)
        self.relu, self.extra = nn.ReLU(inplace=True), nn.Identity()
        for norm in (self.bn1, self.bn2):
            norm.running_mean.normal_()
            norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        out = self.bn2(self.conv2(self.extra(self.relu(self.bn1(self.conv1(x))))))
        out += x
        return self.relu(out)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Switch(nn.Module):
    def __init__(self):
        super().__init__()
        self.bright, self.dark = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)

    def forward(self, x):
        return self.bright(x) if x.mean() > 1.5 else self.dark(x)


def network(extra=None):
    torch.manual_seed(0)
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5))
    net = nn.Sequential(Block(), Block(), Block(), *head)
    net[1].extra = extra or nn.Identity()
    return net.eval()


def image(*shape, mean=0.0):
    return torch.randn(shape or (1, 4, 8, 8), generator=torch.Generator().manual_seed(1)) + mean


def export(module, *example, dynamo=False, free=(), names=("x", "mask")):
    names = list(names[: len(example)])
    if dynamo:
        return torch.onnx.export(module, example, input_names=names, verbose=False).model_proto
    file, axes = io.BytesIO(), {"x": {axis: f"size_{axis}" for axis in free}}
    torch.onnx.export(module, example, file, input_names=names, dynamo=False, dynamic_axes=axes)
    return file.getvalue()


def blamed(model, module, x):
    """Each finding's module and cause. onnxruntime is left out, as starting it takes longest."""
    with patch.object(process, "_BOOTSTRAP", "raise SystemExit"):
        report = graphrun.validate(model, {"x": x.numpy()}, expect=module)
    assert report.verdict != "incomplete"
    assert all(each.kind == "expected" and each.nodes and each.remedy for each in report.findings)
    return [(each.module, each.message.partition(": ")[2]) for each in report.findings]
