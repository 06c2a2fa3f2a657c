"""Small cases for aliases, ops with only large samples, and ops that only Core ATen brings."""

import torch
import torch.nn.functional as F

from tests.importers.pytorch.exporting import case_of

aten = torch.ops.aten
UNARY = """absolute arccos arcsin arcsinh arctan arctanh conj_physical det fix inverse mT msort
    linalg_matrix_exp negative nonzero slogdet special_digamma special_erf special_erfc
    special_erfinv
    special_exp2 special_expit special_expm1 special_gammaln special_i0 special_log1p special_logit
    special_psi special_sinc _pdist_forward"""
BINARY = """arctan2 greater greater_equal less less_equal linalg_matmul multiply not_equal
    special_xlogy"""
TRANSFORMS = [f"fft_{kind}{n}" for kind in ("fft", "ifft", "rfft", "ihfft") for n in ("", "2", "n")]

CALLS = [
    *(lambda x, op=op: getattr(aten, op)(x) for op in UNARY.split()),
    *(lambda x, op=op: getattr(aten, op)(x, x.t()) for op in BINARY.split()),
    *(lambda x, op=op: torch.view_as_real(getattr(aten, op)(x).clone()) for op in TRANSFORMS),
    lambda x: (aten.kron(x, x[:2]), aten.arccosh(x + 1), aten.special_round(x * 9)),
    lambda x: (aten.__and__(x > 0.3, x < 0.7), aten.__or__(x < 0.3, x > 0.7)),
    lambda x: (aten.clip(x, 0.3, 0.6), aten.ger(x[0], x[1]), aten.matrix_power(x, 3)),
    lambda x: (aten.concat([x, -x]), aten.concatenate([x, -x], 1), aten.row_stack([x, x[0]])),
    lambda x: (aten.moveaxis(x, 0, 1), aten.swapaxes(x, 0, 1), aten.swapdims(x, 0, 1)),
    lambda x: (aten._softmax(x, 0, False), aten._log_softmax(x, 0, False), aten.tile(x, [2])),
    lambda x: (aten.special_softmax(x, 0), aten.special_log_softmax(x, 0)),
    lambda x: (aten.special_logsumexp(x, [0]), aten.special_multigammaln(x + 2, 2)),
    lambda x: (aten._cdist_forward(x, x[:2], 3, None),),
    lambda x: (aten._adaptive_avg_pool2d(x[None], [2, 2]), aten.triu_indices(3, 4, 1)),
    lambda x: (
        aten._adaptive_avg_pool3d(x[None, None], [1, 2, 2]),
        aten.nonzero_static(x, size=11),
    ),
    lambda x: (aten._unique2(x.round(), True, True, True), F.embedding(x.argmax(0), x)),
    lambda x: aten._embedding_bag(x, x.argmax(0), torch.tensor([0, 1]))[0],
    lambda x: F.conv_transpose3d(x.view(1, 3, 1, 1, 3), x.view(3, 1, 1, 3, 1), stride=2),
    lambda x: aten.grid_sampler_3d(x[None, None, None], x[None, None, None] - 0.5, 0, 0, False),
    lambda x: torch.linalg.lu_solve(*torch.linalg.lu_factor(x), x.t(), adjoint=True),
    lambda x: aten.max_pool2d_with_indices(x[None], [2, 2], [1, 1]),
    lambda x: aten.max_pool3d_with_indices(x[None, None], [1, 2, 2], [1, 1, 1]),
    lambda x: aten._conj(torch.complex(x, x.t())).imag,
    lambda x: (x.t().contiguous(), aten.slice_scatter(x, -x[:2], 0, 0, 3, 2)),
]


def only_large_samples(x):
    signed, wide = x * 2 - 1, (x * 10 - 5).round(decimals=1)
    special = torch.cat([wide[0], torch.tensor([torch.nan, torch.inf, -torch.inf, 0])])
    smooth = "asin asinh atan atanh deg2rad erf erfinv expm1 log1p rad2deg sinh tan"
    grid = torch.stack([signed, signed.t()], -1)[None]
    return (
        *(getattr(aten, op)(signed) for op in smooth.split()),
        *(getattr(aten, op)(wide) for op in ("ceil", "frac", "sgn", "sign", "signbit", "trunc")),
        *(getattr(aten, op)(special) for op in ("isinf", "isnan", "isneginf", "isposinf")),
        *(aten.cartesian_prod([x[0], x[1, :2]]), x.new_ones(2, 4)),
        aten.adaptive_avg_pool3d(x[None, None], [1, 2, 2]),
        aten.channel_shuffle(x.flatten()[:6].view(1, 6, 1), 2),
        aten.grid_sampler_2d(x[None, None], grid, 0, 0, False),
    )


def extremes_with_nan(x):
    y = x.masked_fill(torch.eye(3, dtype=torch.bool), torch.nan)
    return y.amax(1), y.amin(1), y.argmax(1), y.argmin(1), *y.max(0)


def from_data(x):
    rows, columns = x.round().nonzero(as_tuple=True)
    is_first = torch.sym_not((x[0, 0] > 0.5).item())
    return rows, columns, torch.scalar_tensor(is_first), torch.scalar_tensor(rows.shape[0] + 2)


def unwritten(x):
    """Memory that was never written is 0 here, and anything in PyTorch."""
    made = torch.empty(3), torch.empty_like(x), x.new_empty(3), torch.empty_strided([3], [1])
    return *made, torch.empty_permuted([2, 3], [1, 0])


def cases():
    x = torch.tensor([[0.9, 0.2, 0.5], [0.1, 0.8, 0.35], [0.65, 0.2, 0.75]])
    for at in range(0, len(CALLS), 8):
        calls = CALLS[at : at + 8]
        yield case_of(f"spellings_{at}", lambda x, calls=calls: [call(x) for call in calls], (x,))
    yield case_of("extremes_with_nan", extremes_with_nan, (x,))
    yield case_of("only_large_samples", only_large_samples, (x,))
    yield case_of("from_data", from_data, (x,))
    case = case_of("unwritten", unwritten, (x,))
    for result in case.samples[0][1].values():
        result.fill(0)
    yield case
