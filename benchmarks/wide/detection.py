"""Models that find objects in a picture, or label each of its pixels."""

import numpy as np
import torch
import transformers as hf
from sources import Workload, normal, pixels
from torch import Tensor, nn

from wide.layers import Skip, conv_bn, perceptron
from wide.untrained import configured, untrained


def onnx_node(op: str, stand_in: Tensor, *inputs: Tensor, **attributes: float) -> Tensor:
    """An op that PyTorch lacks, for the TorchScript exporter, which traces on with `stand_in`."""
    result = stand_in.tolist()  # So that the trace does not depend on how it was made.

    class Node(torch.autograd.Function):
        forward = staticmethod(lambda *_: torch.tensor(result))
        symbolic = staticmethod(lambda graph, *values: graph.op(op, *values, **attributes))

    return Node.apply(*inputs)


class CrossStage(nn.Module):
    """YOLOv8's C2f block, with one bottleneck. It takes the concatenation of its arguments."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.enter = conv_bn(inputs, outputs)
        self.bottleneck = Skip(*(conv_bn(outputs // 2, outputs // 2, 3) for _ in range(2)))
        self.leave = conv_bn(outputs * 3 // 2, outputs)

    def forward(self, *parts: Tensor) -> Tensor:
        halves = self.enter(torch.cat(parts, 1) if parts[1:] else parts[0]).chunk(2, 1)
        return self.leave(torch.cat([*halves, self.bottleneck(halves[1])], 1))


class Pyramid(nn.Module):
    """YOLOv8n's backbone and neck, which give features at strides of 8, 16 and 32."""

    def __init__(self) -> None:
        super().__init__()
        stages = [
            nn.Sequential(conv_bn(width, 2 * width, 3, stride=2), CrossStage(2 * width, 2 * width))
            for width in (16, 32, 64, 128)
        ]
        self.to8 = nn.Sequential(conv_bn(3, 16, 3, stride=2), *stages[:2])
        self.to16, self.to32 = stages[2], nn.Sequential(stages[3], conv_bn(256, 128))
        self.pool, self.pooled = nn.MaxPool2d(5, 1, 2), conv_bn(4 * 128, 256)
        self.enlarge = nn.Upsample(scale_factor=2)
        self.top_down = nn.ModuleList(CrossStage(3 * width, width) for width in (128, 64))
        self.halve = nn.ModuleList(conv_bn(width, width, 3, stride=2) for width in (64, 128))
        self.bottom_up = nn.ModuleList(CrossStage(3 * width, 2 * width) for width in (64, 128))

    def forward(self, image: Tensor) -> list[Tensor]:
        at8 = self.to8(image)
        at16 = self.to16(at8)
        once = self.pool(at32 := self.to32(at16))
        twice = self.pool(once)
        at32 = self.pooled(torch.cat([at32, once, twice, self.pool(twice)], 1))
        at16 = self.top_down[0](self.enlarge(at32), at16)
        levels = [self.top_down[1](self.enlarge(at16), at8)]
        for halve, block, beside in zip(self.halve, self.bottom_up, (at16, at32), strict=True):
            levels.append(block(halve(levels[-1]), beside))
        return levels


class Detector(nn.Module):
    """YOLOv8n: each cell gives 16 bins for each side of its box, and 80 classes."""

    def __init__(self, suppress: bool) -> None:
        super().__init__()
        self.pyramid, self.suppress = Pyramid(), suppress
        self.heads = nn.ModuleList(
            nn.Sequential(conv_bn(width, 80, 3), conv_bn(80, 80, 3), nn.Conv2d(80, 4 * 16 + 80, 1))
            for width in (64, 128, 256)
        )
        self.distance = nn.Sequential(nn.Softmax(1), nn.Conv2d(16, 1, 1, bias=False))

    def decoded(self, cells: Tensor, stride: int) -> tuple[Tensor, Tensor]:
        bins, logits = cells.flatten(2).split([4 * 16, 80], 1)
        # The offsets give random weights boxes that are not empty, and few high scores.
        sides = self.distance(bins.unflatten(1, (4, 16)).transpose(1, 2))[:, 0] + 2
        rows, columns = (torch.arange(count) + 0.5 for count in cells.shape[2:])
        middle = torch.stack(torch.meshgrid(rows, columns, indexing="ij")).flatten(1)
        corners = torch.cat([middle - sides[:, :2], middle + sides[:, 2:]], 1)
        return corners * stride, torch.sigmoid(logits - 3)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        levels = enumerate(self.pyramid(image))
        found = [self.decoded(self.heads[at](level), 8 << at) for at, level in levels]
        corners, scores = (torch.cat(parts, 2) for parts in zip(*found, strict=True))
        boxes = corners.transpose(1, 2)
        if not self.suppress:
            return boxes, scores
        score, label = scores.max(1, keepdim=True)
        apart = boxes + 1000 * label.transpose(1, 2)  # Only boxes of one class overlap.
        most, overlap, least = (torch.tensor([limit]) for limit in (100, 0.45, 0.25))
        stand_in = torch.zeros(5, 3, dtype=torch.int64)
        chosen = onnx_node("NonMaxSuppression", stand_in, apart, score, most, overlap, least)
        picture, _, box = chosen.unbind(1)
        return boxes[picture, box], label[picture, 0, box]


class MaskHeads(nn.Module):
    """Mask R-CNN's second stage, which crops larger boxes from coarser features."""

    def __init__(self) -> None:
        super().__init__()
        scores = perceptron(256 * 7 * 7, 512, 512, 81)
        self.classify = nn.Sequential(nn.MaxPool2d(2), nn.Flatten(), scores, nn.Softmax(1))
        self.segment = nn.Sequential(
            *(conv_bn(256, 256, 3, nn.ReLU), nn.ConvTranspose2d(256, 256, 2, 2), nn.ReLU()),
            *(nn.Conv2d(256, 81, 1), nn.Sigmoid()),
        )

    def forward(self, boxes: Tensor, **levels: Tensor) -> tuple[Tensor, Tensor]:
        width, height = (boxes[:, axis + 2] - boxes[:, axis] for axis in (0, 1))
        octave = torch.floor(torch.log2(torch.sqrt(width * height) / 112) + 4).clamp(3, 5).long()
        crops = torch.zeros(boxes.size(0), 256, 14, 14)
        for number in (3, 4, 5):
            members = torch.nonzero(octave == number)[:, 0]
            inputs = levels[f"p{number}"], boxes[members], torch.zeros_like(members)
            grid = {"output_height_i": 14, "output_width_i": 14, "sampling_ratio_i": 2}
            stand_in = torch.randn(len(members), 256, 14, 14)
            part = onnx_node("RoiAlign", stand_in, *inputs, spatial_scale_f=2.0**-number, **grid)
            crops = crops.scatter(0, members.view(-1, 1, 1, 1).expand_as(part), part)
        scores = self.classify(crops)
        return scores, self.segment(crops)[torch.arange(boxes.size(0)), scores.argmax(1)]


def yolo() -> Workload:
    return untrained(Detector(suppress=False), {"image": normal(1, 3, 640, 640)}, "batch")


def yolo_nms() -> Workload:
    feeds = {"image": normal(1, 3, 416, 416)}
    return untrained(Detector(suppress=True), feeds, "batch", dynamo=False)


def roi_head() -> Workload:
    feeds = {f"p{n}": normal(1, 256, side, side) for n, side in {3: 64, 4: 32, 5: 16}.items()}
    near, extent = np.hsplit(np.random.default_rng(0).random((32, 4)), 2)
    feeds["boxes"] = np.float32(np.hstack([200 * near, 200 * near + 30 + 280 * extent]))
    return untrained(MaskHeads(), feeds, {"boxes": "boxes"}, dynamo=False)


def deeplab() -> Workload:
    module = configured(hf.MobileNetV2ForSemanticSegmentation, num_labels=21, output_stride=8)
    return untrained(module, pixels(side=257), "batch", dynamo=False)


def depth_anything() -> Workload:
    small = {"num_hidden_layers": 4, "hidden_size": 384, "num_attention_heads": 6}
    taps = {"out_indices": [1, 2, 3, 4], "reshape_hidden_states": False}
    encoder = hf.Dinov2Config(image_size=518, **small, **taps)
    config = hf.DepthAnythingConfig(backbone_config=encoder, depth_estimation_type="metric")
    return untrained(hf.DepthAnythingForDepthEstimation(config), pixels(side=266))
