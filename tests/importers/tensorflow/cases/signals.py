"""Complex values, spectra, and the decoders of detection and speech models."""

import numpy as np
import tensorflow as tf

from tests.importers.tensorflow.cases import each, linalg, nn, op, raws, w

signal = tf.signal
TWO = "f:2,3,4"


def parts(results):
    """Each complex result as its two parts."""
    results = tf.nest.flatten(results)
    return [[tf.math.real(z), tf.math.imag(z)] if z.dtype.is_complex else z for z in results]


def on_complex(texts, function):
    """A model that makes a complex number of each two slices of its input's first axis."""
    return texts, lambda x: parts(function(tf.complex(x[0], x[1])))


def with_zeros(z):
    """Rounded, so that some are 0 and some equal, and with no negative zero."""
    return tf.complex(tf.floor(tf.math.real(z) + 0.5), tf.floor(tf.math.imag(z) + 0.5))


def complex_control(z):
    is_positive, index = tf.math.real(z[0, 0]) > 0, tf.cast(tf.math.real(z[0, 0]) > 0, tf.int32)
    results = []
    for factor in (lambda: 1j, lambda: tf.complex(0 * tf.random.uniform([]), 1.0)):
        turn = lambda y=z, factor=factor: y * factor()  # noqa: E731
        results += [
            tf.cond(is_positive, turn, lambda: -z),
            tf.switch_case(index, [turn, lambda: z * z]),
            tf.while_loop(lambda i, _: i < 3, lambda i, y, turn=turn: (i + 1, turn(y)), (0, z))[1],
        ]
    return results


def boxes(x):
    """Corners in either order, within about 0 to 1, so that many overlap."""
    return tf.concat([0.2 + 0.15 * x[..., :2], 0.7 + 0.3 * x[..., 2:]], -1)


def suppressions(x, scores):
    given = boxes(x), scores
    return [
        op("NonMaxSuppression", *given, 9, iou_threshold=0.2),
        op("NonMaxSuppression", *given, 9),
        op("NonMaxSuppressionV2", *given, 2, 0.3),
        op("NonMaxSuppressionV3", *given, 9, 0.4, -0.3),
        op("NonMaxSuppressionV4", *given, 9, 0.3, -1.0, pad_to_max_output_size=True),
        op("NonMaxSuppressionV5", *given, 9, 0.3, -1.0, 0.0),
    ]


def soft_suppressions(x, scores):
    flat = (
        tf.concat([boxes(x), [[0.5, 0.1, 0.5, 0.9], [1.2, 1.3, 2, 2]]], 0),
        tf.concat([scores, [0.6, 0.5]], 0),
    )
    return [
        op("NonMaxSuppressionV5", *flat, 20, 0.2, 0.1, 0.4, pad_to_max_output_size=True),
        op("NonMaxSuppressionV5", *flat, 20, 1.0, -np.inf, 0.1),
        op("NonMaxSuppressionV5", boxes(x), scores, 3, 0.3, -0.5, nn.relu(x[0, 0])),
        op("NonMaxSuppressionV5", boxes(x)[:0], scores[:0], 3, 0.3, -0.5, 0.5),
    ]


def combined(x, scores):
    def run(corners, *limits, **settings):
        return op("CombinedNonMaxSuppression", corners, scores, *limits, **settings)

    return [
        run(boxes(x), 2, 5, 0.3, 0.1),
        run(boxes(x)[:, :, :1], 4, 40, 0.2, -0.5, clip_boxes=False),
        run(boxes(x), 2, 9, 0.5, 1.2, pad_per_class=True),
        run(boxes(x), 2, 4, 0.5, 99.0, pad_per_class=True),
    ]


def ctc(logits, shorter):
    lengths = tf.shape(logits)[0] - 2 * shorter
    return [
        op("CTCGreedyDecoder", logits, lengths),
        op("CTCGreedyDecoder", logits, lengths, merge_repeated=True, blank_index=0),
        op("CTCGreedyDecoder", logits, 0 * lengths),
        tf.sparse.to_dense(nn.ctc_greedy_decoder(logits, lengths, blank_index=-2)[0][0], -1),
    ]


def mfccs(audio):
    power = op("AudioSpectrogram", audio, window_size=100, stride=60, magnitude_squared=True)
    limits = {"lower_frequency_limit": 300.0, "upper_frequency_limit": 2500.0}
    counts = {"filterbank_channel_count": 9, "dct_coefficient_count": 5}
    rate = 5000 + tf.shape(audio)[1] * 500
    return [op("Mfcc", power, 16000), op("Mfcc", power, rate, **limits, **counts)]


def masked_speech(x):
    z = signal.stft(x, 16, 4)
    window = signal.inverse_stft_window_fn(4)
    return signal.inverse_stft(z * tf.cast(tf.sigmoid(abs(z)), z.dtype), 16, 4, window_fn=window)


SIGNALS = {
    "parts of complex numbers": on_complex(
        TWO,
        lambda z: [
            abs(z),
            tf.math.angle(z),
            tf.math.conj(z),
            tf.transpose(z, conjugate=True),
            tf.complex(tf.math.real(z[0]), tf.math.imag(z[:, :1])),
        ],
    ),
    "complex casts": on_complex(
        TWO,
        lambda z: [
            *(op("Cast", z, DstT=dtype) for dtype in (tf.complex128, tf.float64)),
            tf.cast(abs(z), tf.complex128) * (2 - 1j),
            z + w(4) * np.complex64(1 + 2j),
            tf.bitcast(tf.bitcast(z, tf.float32)[::-1], tf.complex64),
        ],
    ),
    "complex arithmetic": on_complex(
        TWO, lambda z: raws("Add AddV2 Div Mul Pow RealDiv SquaredDifference Sub")(z, z[::-1, :1])
    ),
    "complex functions": on_complex(TWO, raws("Cos Exp Log Neg Reciprocal Rsqrt Sin Sqrt Square")),
    "complex zeros": on_complex(
        "f:2,4,6",
        lambda z: [
            raws("DivNoNan Equal MulNoNan NotEqual")(with_zeros(z), with_zeros(z[::-1])),
            raws("OnesLike Sign ZerosLike")(with_zeros(z)),
            tf.pow(with_zeros(z), 0.5),
            tf.pow(with_zeros(z), 0),
        ],
    ),
    "complex sizes": on_complex("f:2,h,w", raws("Rank Shape Size")),
    "complex slices": on_complex(
        TWO,
        lambda z: [
            z[1:, ::-2],
            tf.slice(z, [1, 1], [2, 2]),
            tf.gather(z, [2, 0], axis=1),
            tf.gather_nd(z, [[2, 1]]),
            tf.split(z, 2, 1),
            tf.split(z, [1, 2]),
            tf.unstack(z),
        ],
    ),
    "complex shapes": on_complex(
        TWO,
        lambda z: [
            tf.reshape(z, [2, 6]),
            tf.squeeze(tf.expand_dims(z, 1)),
            tf.transpose(z),
            tf.reverse(z, [0]),
            signal.fftshift(z),
            tf.tile(z, [1, 2]),
            tf.broadcast_to(z[0], [2, 4]),
        ],
    ),
    "complex joins": on_complex(
        TWO,
        lambda z: [
            tf.concat([z, z[:1]], 0),
            tf.stack([z, -z], 1),
            tf.pad(z, [[1, 0], [0, 2]]),
            tf.pad(z, [[1, 0], [0, 2]], constant_values=1 + 2j),
            tf.pad(z, [[1, 0], [0, 2]], "REFLECT"),
            tf.fill([2], z[1, 1]),
            raws("Select SelectV2")(abs(z) > 1, z, z[::-1]),
        ],
    ),
    "complex sums": on_complex(
        TWO,
        lambda z: [
            raws("Cumsum Mean Sum")(z, 1),
            tf.add_n([z, z[::-1], z]),
            nn.bias_add(z, z[0]),
            tf.scatter_nd([[2], [0], [2]], z, [4, 4]),
            raws("TensorScatterAdd TensorScatterUpdate")(z, [[1]], z[:1]),
        ],
    ),
    "complex matrices": on_complex(
        "f:2,2,3,3",
        lambda z: [
            op("MatMul", z[0], z[1], transpose_a=True),
            raws("BatchMatMul BatchMatMulV2", adj_x=True)(z, z[::-1]),
            op("BatchMatMulV3", z, z[::-1], Tout=z.dtype, adj_y=True),
            tf.einsum("bij,bkj->ik", z, z),
            tf.einsum("bij->jb", z),
            linalg.band_part(z, 1, 0),
            linalg.diag_part(z),
            linalg.diag(z[0]),
            linalg.set_diag(z, z[:, 0]),
        ],
    ),
    "complex copies": on_complex(
        TWO,
        lambda z: [
            tf.identity(z),
            tf.identity_n([z]),
            tf.stop_gradient(z),
            tf.ensure_shape(z, [3, 4]),
        ],
    ),
    "complex lists": on_complex(
        "f:2,h,3",
        lambda z: [
            tf.map_fn(lambda row: row * row[0], z),
            tf.TensorArray(z.dtype, 3).write(1, z).stack(),
            *(
                tf.TensorArray(dtype, 2, element_shape=[3]).stack() + tf.cast(z[0], dtype)
                for dtype in (tf.complex64, tf.complex128)
            ),
        ],
    ),
    "complex control flow": on_complex("f:2,2,3", complex_control),
    "fft": on_complex("f:2,n,4,t", each(signal, "fft fft2d fft3d ifft ifft2d ifft3d")),
    "fft in float64": on_complex("d:2,n,t", each(signal, "fft ifft")),
    "rfft": (
        "f:n,4,t",
        lambda x: parts(
            [
                each(signal, "rfft rfft2d rfft3d")(x),
                op("RFFT", x, [4]),
                signal.rfft2d(x, [3, 8]),
                op("RFFT2D", x, [1, 4]),
                op("RFFT2D", x[:, :1], [1, 4]),
            ]
        ),
    ),
    "spectra of two free sizes": (
        "f:n,t",
        lambda x: parts([signal.rfft(x) * 2j, signal.fft2d(tf.cast(x, tf.complex64)) * 2j]),
    ),
    "irfft": on_complex(
        "f:2,n,4,t",
        lambda z: [
            each(signal, "irfft irfft2d irfft3d")(z),
            *(signal.irfft(z, [length]) for length in (5, 6, 16)),
            signal.irfft2d(z, [3, 7]),
        ],
    ),
    "stft": (
        "f:n,50",
        lambda x: [abs((z := signal.stft(x, 20, 8))[..., 1:] / 2), abs(tf.transpose(z, [0, 2, 1]))],
    ),
    "masked speech": ("f:n,40", masked_speech),
    "cosine transforms": (
        "f:n,6",
        lambda x: [signal.dct(x), signal.idct(x), signal.mfccs_from_log_mel_spectrograms(x)],
    ),
    "spectrogram": (
        "f:w,n",
        lambda audio: [
            op("AudioSpectrogram", audio, window_size=5, stride=2),
            op("AudioSpectrogram", audio, window_size=4, stride=5, magnitude_squared=True),
        ],
    ),
    "mfcc": ("f:230,n", mfccs),
    "suppression": ("f:w,4 f:w", suppressions),
    "soft suppression": ("f:w,4 f:w", soft_suppressions),
    "suppression by overlaps": (
        "f:w,w f:w",
        lambda x, scores: op("NonMaxSuppressionWithOverlaps", x, scores, 4, 0.9, -1.0),
    ),
    "combined suppression": ("f:n,w,3,4 f:n,w,3", combined),
    "ctc": ("f:w,n,3 i:n", ctc),
}
DEPEND_ON_SIZES = ("rfft", "irfft", "mfcc", "combined suppression", "soft suppression")
