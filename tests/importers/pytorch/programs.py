"""Cases for what PyTorch's op samples leave out: layers, writes, control flow and free sizes."""

import math
from collections import namedtuple
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop

from tests.importers.pytorch.exporting import case_of

aten = torch.ops.aten
randn = torch.randn


def write_through_slices(x):
    y = x.clone()
    row, before = y[1], y + 0
    y[:, 1:3] += 10
    y[0, ::2] = -1
    y[-1].mul_(row)
    y[2, -2:].fill_(7)
    return y, row, before


def write_through_other_views(x):
    y = x * 1
    flat, (left, right) = y.view(-1), y.chunk(2, 1)
    y.t()[0].zero_()
    y.diagonal().add_(5)
    right.unsqueeze(0).neg_()
    F.dropout(left, 0.5, training=False).relu_()
    y.unbind()[1].copy_(x[2])
    return y, flat, left


def write_to_copies_or_views(x):
    """Whether reshape, contiguous and `to` copy depends on the strides and the dtype."""
    y = x + 1
    y.t().reshape(-1).mul_(2)
    y.reshape(-1)[3:].mul_(3)
    y.t().contiguous().mul_(5)
    y.contiguous()[0].mul_(7)
    y.double().mul_(11)
    y.float()[1].mul_(13)
    y.to(torch.float32, copy=True).mul_(17)
    y[:, :2].flatten().mul_(19)
    y[:, :4].reshape(1, -1, 2, 2).mul_(23)
    return y


def write_by_index(x):
    y, flags = x.clone(), x > 0
    flags |= x < -1
    y[flags] = 0.5
    y[:, x[0].argsort()[:2]] = x[:, :2]
    y.masked_fill_(x > 1, -math.inf).transpose_(0, 1)
    z = torch.zeros(4, 4).fill_diagonal_(x.shape[0])
    torch.add(z, 1, out=z)
    with torch.no_grad():
        z[1:].add_(x[0, :4])
    return y, z, flags


def promote(x):
    small, byte = (x * 9).to(torch.int8), (x.abs() * 50).to(torch.uint8)
    wide = torch.tensor(2.5, dtype=torch.float64)
    return (
        *(small * 100, small + byte, small / 3, small * 0.5, small > 0.5, byte - 200, small.sum()),
        *(x * wide, small * wide, (x > 0) + (x < 1), (x > 0) * 3, x.half() / 1e5, small**2),
        *(
            small // -4,
            small % -4,
            byte == small,
            small.long() ** (byte % 30 - 3).char(),
            x.half() * x,
        ),
        *(torch.cat([small, x]), torch.where(x > 0, small, 0.5), small.clamp(-2.5, 3), -byte),
    )


def compute_sizes(x):
    rows, columns = x.shape
    root, ratio = torch.sym_sqrt(columns), rows / columns
    flags = [rows > 4, rows >= 5, rows < 5, rows <= 4, rows == 4, rows != 4]
    flags += [flags[0] & flags[2], flags[0] | flags[4], torch.sym_not(flags[0])]
    sizes = [(rows - 5) // 2, -rows % 3, rows * columns, rows**2, x.numel(), math.trunc(ratio * 3)]
    sizes += [torch.sym_max(rows, 4), torch.sym_min(rows, 5), rows << 2, columns >> 1]
    sizes += [torch.sym_ite(flags[0], rows, columns), aten.sym_numel(x)]
    return (
        x / root * torch.sym_float(rows),
        x[1 : rows - 1].flatten(),
        *map(torch.scalar_tensor, sizes + flags),
    )


def sizes_from_data(x):
    kept = x[x[:, 0] > 0]
    count = (x > 1).sum().item()
    torch._check(count >= 0)
    rows, columns = torch.where(x > 2)
    return kept.view(-1, 2, 3).sum(0), torch.arange(count), x[rows, columns], x * x.max().item()


def branch(x):
    def positive(y):
        z = y.sin()
        z[0].mul_(2)
        return torch.cond(y.max() > 2, lambda v: (v * 2, -v), lambda v: (v * 3, v + 1), (z,))

    return torch.cond(x.sum() > 0, positive, lambda y: (y.cos(), y + 1), (x,))


def loops(x):
    start = torch.tensor(0), x.abs() + 0.1
    count, grown = while_loop(lambda _, y: y.sum() < 99, lambda n, y: (n + 1, y * 2 + x**2), start)
    last, steps = scan(lambda h, row: (h.tanh() + row, h * 2), x[0] * 0, x)
    return count, grown, last, steps, map_rows(lambda row, other: row * other.sum(), x, x + 1)


def attend(q, k, v):
    length, attention = q.shape[-2], F.scaled_dot_product_attention
    allowed = (k[:, :1, :, 0] > 0)[:, :, None]
    blind = torch.arange(length)[:, None] > 0  # The first query may see nothing.
    return (
        *(attention(q, k, v, allowed), attention(q, k, v, allowed & blind)),
        *(attention(q, k, v, is_causal=True, scale=0.3), attention(q, k, v, k[0, :1, :, 0])),
        attention(q, k, v, torch.where(allowed & blind, 0, -math.inf)),
        attention(q, k[:, :2], v[:, :2], enable_gqa=True),
        *(attention(q[0], k[0], v[0]), attention(q, k[:1], v[:1], allowed & blind)),
    )


def spectra(x):
    window = torch.hann_window(12)
    odd = torch.stft(x, 12, 3, window=window, return_complex=True)
    even = torch.stft(x[0], 16, 4, 12, window, normalized=True, return_complex=True)
    turned = torch.view_as_complex(x.reshape(2, -1, 2)) * torch.polar(x[0, :1].abs(), x[1, :1])
    z = torch.complex(x, x.flip(0))
    mixed = torch.cat([(z / (1 + z.conj()) - 2j).exp(), -z.conj_physical()]).transpose(0, 1)
    return (
        *(
            odd[..., :-1].abs(),
            odd.abs() ** 2,
            even.angle().cos(),
            torch.istft(odd, 12, 3, window=window),
        ),
        *(torch.view_as_real(turned), mixed.real, mixed.imag, z.to(torch.complex128).imag),
        torch.fft.irfft(torch.fft.fft(torch.fft.rfft(x), dim=0, norm="ortho")),
    )


def resample(x):
    resize, volume, line = F.interpolate, x[:, :, None], x[:, :, 0]
    modes = {"nearest": (line, x, volume), "nearest-exact": (line, x, volume), "linear": (line,)}
    modes |= {"bilinear": (x,), "bicubic": (x,), "trilinear": (volume,)}
    return (
        *(
            resize(y, scale_factor=f, mode=m)
            for m, ys in modes.items()
            for y in ys
            for f in (2, 1.7)
        ),
        *(resize(x, (3, 4), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")),
        *(F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.avg_pool2d(x, 3, 2, 1, ceil_mode=True)),
        *(F.adaptive_avg_pool2d(x, (3, 4)), *F.adaptive_max_pool2d(x, (3, 4), True)),
        *(
            F.max_pool1d(line, 2),
            F.max_pool3d(volume, (1, 2, 2)),
            F.pixel_unshuffle(x[..., :6, :6], 2),
        ),
        F.fold(F.unfold(x, 2, 1, 1, 2), x.shape[2:], 2, 1, 1, 2),
        *(F.affine_grid(x[:, 0, :2, :3], (2, 1, 3, 4), corners) for corners in (False, True)),
        *(aten.reflection_pad1d(line, [1, 2]), aten.replication_pad1d(line, [1, 2])),
        *(aten.reflection_pad2d(x, [1, 2, 2, 0]), aten.replication_pad2d(x, [1, 2, 2, 0])),
        aten.reflection_pad3d(volume, [1, 2, 2, 0, 0, 0]),
        aten.replication_pad3d(volume, [1, 2, 2, 0, 1, 0]),
    )


def noise(x):
    """Only the moments of noise can be compared."""
    big = x.new_empty(20_000)
    normal, uniform = (
        (randn(20_000), torch.randn_like(big)),
        (torch.rand(20_000), torch.rand_like(big)),
    )
    return (
        *((y.mean().abs() < 0.05) & ((y.std() - 1).abs() < 0.05) for y in normal),
        *(((y.mean() - 0.5).abs() < 0.05) & (y.min() >= 0) & (y.max() < 1) for y in uniform),
    )


def extremes_of_nan(x):
    return (
        *(x.max(), x.min(), x.amax(1), x.amin(0), *x.max(1), x.argmin()),
        *(*x.min(1), *x.max(0), x.argmax(), x.argmin(1, True), x.double().argmax(1), *x.aminmax()),
        *(x.half().argmin(1), x.topk(2)[0], *F.adaptive_max_pool1d(x, 3, return_indices=True)),
        *(torch.linalg.vector_norm(x, order, 1) for order in (math.inf, -math.inf)),
    )


def assertions(x):
    """test_guards.py has the runs that fail."""
    torch._check(x[x > 0].shape[0] >= 1)
    torch._assert_async((x < 9).all(keepdim=True, dim=(0, 1)), "it is below 9")
    return x * 2, x.sum()


def rare_spellings(x):
    labels, windows = (
        x.argmax(1),
        (torch.hamming_window, torch.blackman_window, torch.bartlett_window),
    )
    return (
        *(window(7, periodic=periodic) for window in windows for periodic in (False, True)),
        *(F.rrelu(x), F.relu6(x * 5), F.alpha_dropout(x), F.feature_alpha_dropout(x), +x),
        *(aten.feature_dropout(x, 0.5, False), *aten.native_dropout(x, 0.5, False)),
        *(aten._is_all_true(x > 0), aten._is_any_true(x > 0), aten._unsafe_view(x, [-1])),
        *(aten._unsafe_index(x, [labels % 3]), aten._unsafe_index_put(x, [labels[:1] % 3], x[:1])),
        *(aten.nll_loss(x, labels), aten.nll_loss2d(x[..., None, None], labels[:, None, None])),
        *(aten._weight_norm(x, x[:, :1]), aten.frobenius_norm(x, [1]), aten.norm(x, 3)),
        *(aten._conj_physical(x), aten.lift_fresh(x)),
        *(x.type_as(labels), aten.native_channel_shuffle(x[..., None], 2)),
        *(x.long() << 2, (x * 9).long() >> 1, (x > 0) ^ (x > 1), x.to(torch.int16)),
        *(*aten.unsafe_split_with_sizes(x, [1, 2]), *aten._unique(labels, True, True)),
        *(*torch.unique(x > 0, True, True, True, 1), aten.mH(x), aten.adjoint(x)),
        nn.utils.rnn.pad_sequence([x, x[1:]], padding_value=2, padding_side="left"),
        aten._embedding_bag_forward_only(x, labels % 3, labels[:1] * 0, mode=1)[0],
        aten._convolution(x[None], x.view(2, 3, 3), None, [1], [0], [1], 0, [0], 1, *[False] * 4),
    )  # fmt: skip


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([
            nn.LSTM(6, 3, 2, batch_first=True, bidirectional=True), nn.GRU(6, 3, 2),
            nn.RNN(6, 3, bias=False, bidirectional=True), nn.RNN(6, 3, nonlinearity="relu"),
        ])  # fmt: skip
        self.cells = nn.ModuleList([
            nn.LSTMCell(6, 3), nn.GRUCell(6, 3),
            nn.RNNCell(6, 3, bias=False), nn.RNNCell(6, 3, nonlinearity="relu"),
        ])  # fmt: skip

    def forward(self, x):
        row, state = x[0], x[1, :, :3]
        states = [(state, -state), state, state, state]
        cells = [cell(row, h) for cell, h in zip(self.cells, states, strict=True)]
        return [layer(x) for layer in self.layers], cells, self.layers[1](x, x[:2, :, 3:])


class RmsNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(randn(6))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1))


Pair = namedtuple("Pair", "low high")
torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="programs.Pair")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(5, 5, 3, padding=1), nn.BatchNorm1d(5), nn.ReLU(True))
        self.stem[1].running_mean.normal_()
        self.block = nn.TransformerEncoderLayer(6, 2, 8, 0.1, batch_first=True)
        self.norm, self.groups, self.head = RmsNorm(), nn.GroupNorm(1, 5), nn.Linear(6, 4)

    def forward(self, x):
        y = self.groups(self.norm(self.block(self.stem(x))))
        return {"logits": self.head(y), "range": Pair(y.amin(), y.amax()), "add": [y + 1]}


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.count, self.cache = (
            nn.Buffer(torch.tensor(0)),
            nn.Buffer(randn(4, 6), persistent=False),
        )
        self.batch, self.instance = (
            nn.BatchNorm1d(6),
            nn.InstanceNorm1d(1, track_running_stats=True),
        )

    def forward(self, x):
        self.count += 1
        self.cache.index_copy_(0, self.count[None] % 4, x[:1])
        y = self.batch(x) + self.instance(x[:, None])[:, 0]
        moments = (x.running_mean + 2 * x.running_var for x in (self.batch, self.instance))
        return y * self.count + self.cache.sum(0), *moments


def cases():
    torch.manual_seed(0)
    small, large = (randn(3, 6),), (randn(5, 8),)
    for core in (False, True):
        make = partial(
            lambda name, *args, **kw: case_of(name + "_core" * kw["core"], *args, **kw), core=core
        )
        for function in (write_through_slices, write_by_index, write_to_copies_or_views):
            yield make(function.__name__, function, small, large, free=True)
        for function in (promote, rare_spellings):
            yield make(
                function.__name__, function, small, rtol=1e-3 if function is promote else 1e-5
            )
        yield make(
            "sizes_from_data",
            sizes_from_data,
            small,
            (randn(9, 6) * 2,),
            (-small[0].abs(),),
            free=True,
        )
        yield make("branch", branch, *((small[0] + shift,) for shift in (-2, 0.3, 3)))
        yield make("loops", loops, small, large, (small[0] * 99,), free=True)
        heads = [tuple(randn(2, 4, n, 3) for n in sizes) for sizes in ((5, 7, 7), (3, 6, 6))]
        yield make("attend", attend, *heads, free=True)
        yield make("spectra", spectra, (randn(2, 30),), atol=1e-4, rtol=1e-4)
        yield make("resample", resample, (randn(2, 2, 7, 9),), (randn(2, 2, 10, 9),), free=True)
        names = ["logits", "range.low", "range.high", "add.0"]
        batches = (randn(2, 5, 6),), (randn(3, 5, 6),)
        yield make("network", Network().eval(), *batches, free=True, names=names)
        yield make("state", Stateful(), small, (small[0] * 2,), small, stateful=True)
        yield make("recurrent", Recurrent().eval(), (randn(4, 2, 6),))
    yield case_of("compute_sizes", compute_sizes, (randn(4, 6),), large, free=True)
    yield case_of("write_through_other_views", write_through_other_views, small)
    yield case_of("noise", noise, small)
    yield case_of("assertions", assertions, small)
    spots = (torch.arange(4 * 37).view(4, 37) == at for at in (0, 42, 147))
    samples = [(randn(4, 37).masked_fill(spot, math.nan),) for spot in spots]
    infinite = randn(4, 37)  # A NaN wins over infinities on either side of it.
    infinite[:3, 2], infinite[:3, 4], infinite[1:3, 30] = math.inf, -math.inf, math.inf
    infinite[1, 9], infinite[2, 0], infinite[2, 36] = math.nan, math.nan, math.nan
    samples.append((infinite,))
    yield case_of("extremes_of_nan", extremes_of_nan, *samples)
