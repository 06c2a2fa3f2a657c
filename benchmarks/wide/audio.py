"""Models that listen or speak."""

import numpy as np
import torch
import transformers as hf
from sources import Workload, normal
from torch import Tensor, nn
from transformers import audio_utils

from wide.layers import transformer_sizes
from wide.untrained import configured, untrained


def time_delay(inputs: int, outputs: int, kernel: int = 1, dilation: int = 1) -> nn.Module:
    conv = nn.Conv1d(inputs, outputs, kernel, 1, dilation * (kernel // 2), dilation)
    return nn.Sequential(conv, nn.ReLU(), nn.BatchNorm1d(outputs))


class Res2Block(nn.Module):
    """Eight groups of channels, each fed by the one before, then squeeze and excitation."""

    def __init__(self, dilation: int) -> None:
        super().__init__()
        self.steps = nn.ModuleList(time_delay(64, 64, 3, dilation) for _ in range(7))
        self.mix = time_delay(512, 512)
        self.excite = nn.Sequential(
            *(nn.AdaptiveAvgPool1d(1), nn.Conv1d(512, 128, 1), nn.ReLU()),
            *(nn.Conv1d(128, 512, 1), nn.Sigmoid()),
        )

    def forward(self, x: Tensor) -> Tensor:
        first, *others = x.chunk(8, 1)
        done = [first]
        for step, group in zip(self.steps, others, strict=True):
            done.append(step(group + done[-1]))
        mixed = self.mix(torch.cat(done, 1))
        return x + mixed * self.excite(mixed)


class Ecapa(nn.Module):
    """ECAPA-TDNN, which embeds a voice by an attention-weighted mean and deviation over time."""

    def __init__(self) -> None:
        super().__init__()
        self.early = nn.Sequential(time_delay(80, 512, 5), Res2Block(2))
        self.late, self.join = Res2Block(3), time_delay(1024, 1024)
        self.attention = nn.Sequential(
            time_delay(3 * 1024, 128), nn.Tanh(), nn.Conv1d(128, 1024, 1), nn.Softmax(2)
        )
        self.project = nn.Sequential(nn.BatchNorm1d(2 * 1024), nn.Linear(2 * 1024, 192))

    def forward(self, features: Tensor) -> Tensor:
        early = self.early(features)
        frames = self.join(torch.cat([early, self.late(early)], 1))
        overall = (f(frames, 2, keepdim=True).expand_as(frames) for f in (torch.mean, torch.std))
        shares = self.attention(torch.cat([frames, *overall], 1))
        mean = torch.sum(shares * frames, 2)
        variance = torch.sum(shares * (frames - mean.unsqueeze(2)) ** 2, 2)
        statistics = torch.cat([mean, variance.clamp(min=1e-6).sqrt()], 1)
        return nn.functional.normalize(self.project(statistics))


class MelSpectrogram(nn.Module):
    """What Whisper makes of sound at 16 kHz: 80 bands, each 10 ms, over a range of 80 dB."""

    def __init__(self) -> None:
        super().__init__()
        filters = audio_utils.mel_filter_bank(201, 80, 0, 8000, 16000, "slaney", "slaney")
        self.register_buffer("filters", torch.from_numpy(filters.T.astype("f", order="C")))
        self.register_buffer("hann", torch.hann_window(400))

    def forward(self, sound: Tensor) -> Tensor:
        spectrum = sound.stft(400, hop_length=160, window=self.hann, return_complex=True)
        bels = torch.log10(torch.clamp(self.filters @ spectrum.abs() ** 2, min=1e-10))
        return (bels.maximum(bels.max() - 8) + 4) / 4


def conformer() -> Workload:
    sizes = transformer_sizes(layers=2, width=512, heads=8, mlp=2048)
    module = configured(hf.ParakeetForCTC, attn_implementation="eager", encoder_config=sizes)
    feeds = {"input_features": normal(1, 800, 80), "attention_mask": np.ones((1, 800), np.int64)}
    return untrained(module, feeds, "batch length")


def hifigan() -> Workload:
    module = configured(hf.SpeechT5HifiGan, normalize_before=False, upsample_initial_channel=128)
    return untrained(module, {"spectrogram": normal(1, 100, 80) / 4}, "batch length", dynamo=False)


def encodec() -> Workload:
    decoder = configured(hf.EncodecModel).decoder
    return untrained(decoder, {"hidden_states": normal(1, 128, 75)}, dynamo=False)


def speaker_embedder() -> Workload:
    return untrained(Ecapa(), {"features": normal(1, 80, 300)}, "batch _ length")


def log_mel() -> Workload:
    return untrained(MelSpectrogram(), {"sound": normal(1, 10 * 16000) / 10}, "batch length")
