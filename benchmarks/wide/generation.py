"""Models that turn one picture or volume into another."""

import diffusers
import numpy as np
import torch
from sources import Workload, normal
from torch import Tensor, nn

from wide.layers import Skip
from wide.untrained import untrained

ANY_PICTURE = "batch _ height width"


def conv3(inputs: int, outputs: int) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


class Enlarger(nn.Module):
    """One dense block of Real-ESRGAN, then its compact network. It enlarges four times."""

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.fuse = conv3(3, 64), conv3(192, 64)
        self.growth = nn.ModuleList(
            nn.Sequential(conv3(width, 32), nn.LeakyReLU(0.2)) for width in range(64, 192, 32)
        )
        compact = (nn.Sequential(conv3(64, 64), nn.PReLU(64)) for _ in range(4))
        self.detail = nn.Sequential(*compact, conv3(64, 3 * 4 * 4), nn.PixelShuffle(4))
        self.blurry = nn.Upsample(scale_factor=4, mode="bicubic")

    def forward(self, image: Tensor) -> Tensor:
        maps = [stem := self.stem(image)]
        for grow in self.growth:
            maps += [grow(torch.cat(maps, 1))]
        return self.detail(stem + self.fuse(torch.cat(maps, 1)) * 0.2) + self.blurry(image)


class VolumeUNet(nn.Module):
    """Three levels of 3-D convolutions, which give each voxel one of four labels."""

    def __init__(self) -> None:
        super().__init__()

        def unit(inputs: int, outputs: int) -> list[nn.Module]:
            norm = nn.InstanceNorm3d(outputs, affine=True)
            return [nn.Conv3d(inputs, outputs, 3, padding=1), norm, nn.LeakyReLU()]

        self.top = nn.Sequential(*unit(1, 16))
        self.down = nn.Sequential(nn.MaxPool3d(2), *unit(16, 32))
        self.floor = nn.Sequential(nn.MaxPool3d(2), *unit(32, 64), nn.ConvTranspose3d(64, 32, 2, 2))
        self.up = nn.Sequential(*unit(32 + 32, 32), nn.Upsample(scale_factor=2, mode="trilinear"))
        self.head = nn.Sequential(*unit(32 + 16, 16), nn.Conv3d(16, 4, 1), nn.Softmax(1))

    def forward(self, volume: Tensor) -> Tensor:
        half = self.down(whole := self.top(volume))
        half = torch.cat([self.floor(half), half], 1)
        return self.head(torch.cat([self.up(half), whole], 1))


def diffusion_unet() -> Workload:
    module = diffusers.UNet2DConditionModel(
        down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
        mid_block_type=None,
        up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
        block_out_channels=[160, 320],
        cross_attention_dim=768,
        layers_per_block=1,
    )
    latents = {"sample": normal(1, 4, 32, 32), "timestep": np.float32([481])}
    return untrained(module, latents | {"encoder_hidden_states": normal(1, 77, 768)}, "batch")


def diffusion_transformer() -> Workload:
    grid = {"sample_size": 32, "pos_embed_max_size": 32}
    blocks = {"num_layers": 2, "num_attention_heads": 8, "qk_norm": "rms_norm"}
    prompt = {"joint_attention_dim": 1024, "caption_projection_dim": 512}
    module = diffusers.SD3Transformer2DModel(pooled_projection_dim=768, **grid, **blocks, **prompt)
    feeds = {"hidden_states": normal(1, 16, 32, 32), "encoder_hidden_states": normal(1, 77, 1024)}
    feeds |= {"pooled_projections": normal(1, 768), "timestep": np.float32([481])}
    return untrained(module, feeds, {"encoder_hidden_states": "_ length"})


def super_resolution() -> Workload:
    return untrained(Enlarger(), {"image": normal(1, 3, 96, 96)}, ANY_PICTURE)


def reflected(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    """A convolution over mirrored borders, then an instance normalization and a ReLU."""
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, padding_mode="reflect")
    return [conv, nn.InstanceNorm2d(outputs, affine=True), nn.ReLU()]


def style_transfer() -> Workload:
    net = nn.Sequential(*reflected(3, 32, 9), *reflected(32, 64, 3, 2), *reflected(64, 128, 3, 2))
    net.extend(Skip(*reflected(128, 128, 3), *reflected(128, 128, 3)) for _ in range(2))
    for width in (128, 64):
        net.extend([nn.Upsample(scale_factor=2), *reflected(width, width // 2, 3)])
    net.append(reflected(32, 3, 9)[0])
    return untrained(net, {"input": normal(1, 3, 224, 224)}, ANY_PICTURE, dynamo=False)


def unet_3d() -> Workload:
    return untrained(VolumeUNet(), {"volume": normal(1, 1, 32, 48, 48)}, "batch")
