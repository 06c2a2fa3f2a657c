"""Plant export bugs in real models, and see that `validate` names each, and blames no right export.

    python -m tests.validation.export_bugs [WORD...]

It needs torch, transformers and onnxscript, and downloads ResNet-50, MiniLM and whisper-tiny. Words
pick the trials whose names hold them all. The exit status is 1 if any trial is missed.
"""

import contextlib
import copy
import io
import logging
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
import transformers
from torch import nn
from torch.nn import functional

import graphrun


class First(nn.Module):
    """A transformers model with inputs by position, and its first result alone."""

    def __init__(self, model, *names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, x, mask=None):
        return self.model(**dict(zip(self.names, (x, mask), strict=False)))[0]


@cache
def resnet():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    for module in model.modules():
        if isinstance(module, nn.ReLU):
            module.inplace = True
    return First(model, "pixel_values").eval(), [torch.randn(1, 3, 96, 96)]


@cache
def bert():
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    mask = (torch.arange(24) < 20).long()[None]
    module = First(model, "input_ids", "attention_mask")
    return module.eval(), [torch.randint(1000, 20000, (1, 24)), mask]


@cache
def whisper():
    model = transformers.AutoModel.from_pretrained("openai/whisper-tiny")
    return First(model.encoder, "input_features").eval(), [torch.randn(1, 80, 3000) / 2]


class Gain(nn.Module):
    """Tones down a bright image."""

    def forward(self, x):
        if x.mean() > 0.05:
            return x * 0.5
        return x


class Upsampled(nn.Module):
    def __init__(self, align_corners):
        super().__init__()
        self.up = nn.Upsample(scale_factor=2, mode="bilinear", align_corners=align_corners)

    def forward(self, x):
        return self.up(x)


class MeanOverPixels(nn.Module):
    def forward(self, x):
        return x.sum((2, 3), keepdim=True) / int(x.shape[2] * x.shape[3])


class FlattenByLen(nn.Module):
    def forward(self, x):
        return x.reshape(len(x), -1)


class TanhGelu(nn.Module):
    def forward(self, x):
        return functional.gelu(x, approximate="tanh")


def put(name, make):
    return lambda module: module.set_submodule(name, make(module.get_submodule(name)))


def then(name, after):
    return put(name, lambda old: nn.Sequential(old, after))


def setting(name, **attributes):
    return lambda module: vars(module.get_submodule(name)).update(attributes)


def retrained(name):
    def change(module):
        tensor = module.state_dict()[name]
        tensor.mul_(1 + 0.05 * torch.randn(tensor.shape))

    return change


@dataclass
class Trial:
    """`both` changes the module and the export, and `export` the export alone.

    `later` turns the example into the inputs to validate on, which then have `free` axes.
    """

    name: str
    model: Callable
    module: str | None = None
    cause: str = ""
    both: Callable = lambda _: None
    export: Callable = lambda _: None
    reference: Callable = lambda _: None
    later: Callable = lambda inputs: inputs
    free: tuple[int, ...] = ()
    exporters: tuple[str, ...] = ("torchscript", "dynamo")


STAGE = "model.resnet.encoder.stages.3.layers.1.layer.1"
POOLER, LAYER = "model.resnet.pooler", "model.encoder.layer.4"
# The dynamo exporter refuses these, or keeps the size free.
TRACED = ("torchscript",)

TRIALS = [
    Trial("resnet, right", resnet),
    Trial(
        "resnet, right at another size",
        resnet,
        later=lambda _: [torch.randn(2, 3, 64, 80)],
        free=(0, 2, 3),
        exporters=TRACED,
    ),
    Trial("resnet, right with a branch", resnet, both=then(STAGE, Gain()), exporters=TRACED),
    Trial(
        "resnet, traced branch",
        resnet,
        "model.resnet.embedder.embedder.0",
        "branch",
        both=put("model.resnet.embedder.embedder", lambda old: nn.Sequential(Gain(), old)),
        later=lambda x: [x[0] + 1],
        exporters=TRACED,
    ),
    Trial(
        "resnet, traced pixel count",
        resnet,
        POOLER,
        "size",
        both=put(POOLER, lambda _: MeanOverPixels()),
        later=lambda _: [torch.randn(1, 3, 128, 128)],
        free=(2, 3),
        exporters=TRACED,
    ),
    Trial(
        "resnet, traced batch size",
        resnet,
        "model.classifier.0",
        "size",
        both=put("model.classifier.0", lambda _: FlattenByLen()),
        later=lambda _: [torch.randn(2, 3, 96, 96)],
        free=(0,),
        exporters=TRACED,
    ),
    Trial(
        "resnet, other convolution weights",
        resnet,
        f"{STAGE}.convolution",
        "other weights",
        export=retrained(f"{STAGE}.convolution.weight"),
    ),
    Trial(
        "resnet, other statistics",
        resnet,
        f"{STAGE}.normalization",
        "other weights",
        export=retrained(f"{STAGE}.normalization.running_var"),
    ),
    Trial(
        "resnet, module in training mode",
        resnet,
        "model.resnet.embedder.embedder.normalization",
        "training mode",
        reference=nn.Module.train,
    ),
    Trial(
        "resnet, align_corners",
        resnet,
        f"{POOLER}.0.up",
        "align_corners",
        both=put(POOLER, lambda old: nn.Sequential(Upsampled(True), nn.AdaptiveMaxPool2d(1))),
        export=setting(f"{POOLER}.0.up", align_corners=False),
    ),
    Trial(
        "resnet, ceil_mode",
        resnet,
        "model.resnet.embedder.pooler",
        "ceil_mode",
        export=setting("model.resnet.embedder.pooler", ceil_mode=True),
    ),
    Trial("bert, right", bert),
    Trial(
        "bert, LayerNorm's epsilon",
        bert,
        "model.embeddings.LayerNorm",
        "eps",
        export=setting("model.embeddings.LayerNorm", eps=1e-5),
    ),
    Trial(
        "bert, tanh GELU",
        bert,
        f"{LAYER}.intermediate.intermediate_act_fn",
        "approximate",
        export=put(f"{LAYER}.intermediate.intermediate_act_fn", lambda _: TanhGelu()),
    ),
    Trial(
        "bert, other value weights",
        bert,
        f"{LAYER}.attention.self.value",
        "other weights",
        export=retrained(f"{LAYER}.attention.self.value.weight"),
    ),
    Trial(
        "bert, attention's scale",
        bert,
        f"{LAYER}.attention.self",
        "scale",
        export=setting(f"{LAYER}.attention.self", scaling=0.125),
    ),
    Trial(
        "bert, dropout left on",
        bert,
        f"{LAYER}.output.dropout",
        "training mode",
        export=setting(f"{LAYER}.output.dropout", training=True),
    ),
    Trial("whisper, right", whisper),
    Trial(
        "whisper, other positions",
        whisper,
        "model.embed_positions",
        "other weights",
        export=retrained("model.embed_positions.weight"),
    ),
    Trial(
        "whisper, other bias",
        whisper,
        "model.layers.2.fc1",
        "other weights",
        export=retrained("model.layers.2.fc1.bias"),
    ),
    Trial(
        "whisper, reflected padding",
        whisper,
        "model.conv2",
        export=setting("model.conv2", padding_mode="reflect"),
    ),
]


def exported(module, inputs, trial, exporter, path):
    names = ["x", "mask"][: len(inputs)]
    options = {"dynamo": exporter == "dynamo", "input_names": names}
    if exporter == "torchscript":
        options["dynamic_axes"] = {"x": {axis: f"size_{axis}" for axis in trial.free}}
        if any(each.training for each in module.modules()):  # This also stops it from folding.
            options["training"] = torch.onnx.TrainingMode.PRESERVE
    with contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(module, tuple(inputs), path, **options)
    return names


def run(trial, exporter, path):
    torch.manual_seed(0)
    module, example = copy.deepcopy(trial.model())
    trial.both(module)
    module.eval()
    faulty = copy.deepcopy(module)
    trial.export(faulty)
    trial.reference(module)
    names = exported(faulty, example, trial, exporter, path)
    inputs = {name: x.numpy() for name, x in zip(names, trial.later(example), strict=True)}
    began = time.process_time()
    report = graphrun.validate(graphrun.load(path, threads=1), inputs, expect=module)
    return report, time.process_time() - began


def is_named(trial, report):
    if trial.module is None:
        return report.verdict == "agree"
    found = [(x.module, trial.cause in x.message, bool(x.nodes)) for x in report.findings]
    return found == [(trial.module, True, True)]


def main(words):
    warnings.simplefilter("ignore")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        for trial in TRIALS:
            for exporter in trial.exporters:
                name = f"{trial.name}, {exporter}"
                if all(word in name for word in words):
                    report, seconds = run(trial, exporter, Path(folder, "model.onnx"))
                    is_right = is_named(trial, report)
                    told = report.findings[0].message if report.findings else report.verdict
                    print(
                        f"{'ok' if is_right else 'MISSED'}: {name} ({seconds:.0f} s): {told}",
                        flush=True,
                    )
                    if not is_right:
                        missed += 1
                        print(report)
    return missed


if __name__ == "__main__":
    raise SystemExit(1 if main(sys.argv[1:]) else 0)
