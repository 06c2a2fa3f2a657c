import numpy as np

from tests.ops.cases.microsoft import MS, int32, real
from tests.ops.cases.quantization import BYTES, codes, scales
from tests.ops.table import cases


def key_mask(d, batch, queries, keys):
    """In any of its forms. The first key always counts, so that every query sees one."""
    flags = int32(d.rng.random((batch, queries, keys)) < 0.7)
    flags[..., 0] = 1
    return d.choice(None, flags, flags[:, 0], int32(d.integers(batch, 1, keys)))


def score_bias(d, batch, heads, queries, keys):
    return d.maybe(real(d, d.choice(1, batch), d.choice(1, heads), queries, keys))


def options(d, heads):
    return {
        "num_heads": heads,
        "scale": d.maybe(0.25),
        "mask_filter_value": d.maybe(-3.0),
        "unidirectional": d.flag(),
    }


@cases(MS + "Attention")
def attention(d):
    (batch, heads, length, features), before = d.integers(4, 1, 3), d.integer(0, 2)
    widths = [heads * features] * 2 + [heads * (features if before else d.integer(1, 3))]
    return d.case(
        *(real(d, batch, length, 5), real(d, 5, sum(widths)), real(d, sum(widths))),
        key_mask(d, batch, length, before + length),
        real(d, 2, batch, heads, before, features) if before else None,
        None if before else score_bias(d, batch, heads, length, length),
        outputs=2 if before else 1,
        qkv_hidden_sizes=None if before else widths,
        **options(d, heads),
    )


@cases(MS + "QAttention")
def quantized_attention(d):
    batch, heads, length, features = d.integers(4, 1, 3)
    width, dtype = heads * features, d.choice(*BYTES)
    shape = d.choice((), (3 * width,))
    return d.case(
        codes(d, (batch, length, width), np.uint8),
        codes(d, (width, 3 * width), dtype),
        *(real(d, 3 * width), scales(d) / 4, scales(d, shape) / 4),
        key_mask(d, batch, length, length),
        *(codes(d, (), np.uint8), codes(d, shape, dtype)),
        **options(d, heads),
    )


@cases(MS + "MultiHeadAttention")
def multi_head_attention(d):
    (batch, heads, length, features), before = d.integers(4, 1, 3), d.integer(0, 2)
    attributes, width = options(d, heads), heads * features
    keys = length if attributes["unidirectional"] or before else d.integer(1, 4)
    past = [real(d, batch, heads, before, features) if before else None for _ in range(2)]
    return d.case(
        *(real(d, batch, count, width) for count in (length, keys, keys)),
        d.maybe(real(d, 3 * width)),
        key_mask(d, batch, length, before + keys),
        score_bias(d, batch, heads, length, before + keys),
        *past,
        outputs=3 if before else 1,
        **attributes,
    )


@cases(MS + "RotaryEmbedding")
def rotary_embedding(d):
    batch, heads, length, half = d.integers(4, 1, 3)
    spare = d.choice(0, 2)
    features = 2 * half + spare
    x = real(d, *d.choice((batch, heads, length, features), (batch, length, heads * features)))
    positions = d.tensor(d.choice((1,), (batch, length)), np.int64, 0, 4)
    partial = {"num_heads": heads, "rotary_embedding_dim": 2 * half} if spare else {}
    return d.case(x, positions, real(d, 8, half), real(d, 8, half), interleaved=d.flag(), **partial)


@cases(MS + "GroupQueryAttention")
def group_query_attention(d):
    kv_heads, features, before = d.integer(1, 2), 16, d.integer(0, 4)
    heads, length = kv_heads * d.integer(1, 2), d.integer(1, 4)
    batch, total = 1 if before and length > 1 else d.integer(1, 3), before + length
    lengths = [total, *d.integers(batch - 1, 1 if before else total, total)]
    qkv = [real(d, batch, length, count * features) for count in (heads, kv_heads, kv_heads)]
    room, rotates = d.choice(before, total, total + 2), d.flag()
    past = [real(d, batch, kv_heads, room, features) for _ in range(2)]
    for cache in past:
        for sample, count in enumerate(lengths):
            cache[sample, :, max(count - length, 0) :] = 0
    return d.case(
        *d.choice(qkv, [np.concatenate(qkv, axis=2), None, None]),
        *(past if room else [None, None]),
        *(int32(lengths) - 1, int32(total)),
        *(real(d, 12, features // 2) if rotates else None for _ in range(2)),
        d.maybe(d.tensor((batch, length), np.int64, 0, 7)) if rotates else None,
        score_bias(d, batch, heads, length, total),
        d.maybe(real(d, heads)),
        outputs=3,
        num_heads=heads,
        kv_num_heads=kv_heads,
        do_rotary=rotates,
        rotary_interleaved=d.flag(),
        local_window_size=d.maybe(d.integer(1, 3)),
        scale=d.maybe(0.5),
        smooth_softmax=d.maybe(1),
        softcap=d.maybe(2.0),
    )
