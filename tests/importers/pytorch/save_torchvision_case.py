"""Saves the case of torchvision's ops: `python -m tests.importers.pytorch.save_torchvision_case`.

Run it with torch 2.9, the oldest whose files can be read, so that the case checks that too.
"""

from pathlib import Path

import torch
from torchvision import ops

from tests.importers.pytorch.exporting import case_of
from tests.importers.stored import read_cases, write_cases

ARCHIVE = Path(__file__).with_name("cases.tar.xz")


class Detector(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.features = torch.nn.Conv2d(1, 2, 3)

    def forward(self, image, boxes, scores):
        kept = ops.nms(boxes, scores, 0.2)
        rois = torch.cat([(kept[:, None] % 2).float(), boxes[kept]], 1)
        features = self.features(image)
        plain = ops.roi_align(features, rois, (2, 3), 0.5)
        return kept, plain, ops.roi_align(features, rois, 2, 0.7, 2, aligned=True)


def sample(count):
    corners, sides = torch.rand(count, 2) * 12 - 2, torch.rand(count, 2) * 9
    return torch.randn(2, 1, 9, 11), torch.cat([corners, corners + sides], 1), torch.randn(count)


if __name__ == "__main__":
    torch.manual_seed(0)
    case = case_of("torchvision", Detector(), sample(12), sample(30), free=True)
    write_cases(ARCHIVE, [*(x for x in read_cases(ARCHIVE) if x.name != case.name), case])
