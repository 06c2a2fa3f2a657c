"""Invalid nodes of the quantization, ml, text, signal and onnxruntime ops are refused."""

import re

import numpy as np
import pytest

from graphrun.errors import GraphrunError
from tests.ops.case import Case, f32, i64

ML, MS, HUGE = "ai.onnx.ml.", "com.microsoft.", 2**40
X, TOKENS, ONE = np.ones((2, 3), np.float32), np.ones((1, 2, 4), np.float32), f32(1)
CODES, ZERO = np.full((2, 3), 255, np.uint8), np.array(0, np.uint8)
WORDS, SIGNAL = np.array(["a", "b"], object), np.ones((1, 8, 1), np.float32)
PROJECTION = np.ones((4, 12), np.float32)
GROUPED = TOKENS, TOKENS, TOKENS, None, None
HEADS = {"num_heads": 1, "kv_num_heads": 1}
GRAMS = {"min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0, "mode": "TF"}
GRAMS |= {"pool_strings": ["a"], "ngram_counts": [0]}
BLOCKS = np.ones((1, 16), np.float32), np.zeros((1, 1, 8), np.uint8), f32([1])


def node(op, *inputs, outputs=1, **attributes):
    return Case(op, 1 if "." in op else 29, inputs, attributes, outputs)


INVALID = [
    (node("QuantizeLinear", X, f32([1, 2])), "1 scale, or 3 for axis 1"),
    (node("QuantizeLinear", X, f32([1, 2]), axis=2), "axis 2 is out of range"),
    (node("QuantizeLinear", X, f32([1, 2, 3]), ZERO), "same shape"),
    (node("QuantizeLinear", X, ONE, ZERO, output_dtype=3), "its zero point is uint8"),
    (node("QuantizeLinear", X, ONE, output_dtype=1), "cannot quantize to float32"),
    (node("DequantizeLinear", CODES, X, block_size=2), "its scale must be [2, 2]"),
    (node("MatMulInteger", CODES, CODES), "rows of length 3 by columns of length 2"),
    (node("MatMulInteger", CODES, CODES.T, CODES[0]), "one for each row"),
    (node("ConvInteger", CODES[None], CODES[None], CODES[0]), "single scale or zero point"),
    (node("Pack", CODES, bits=3), "below 8"),
    (node("Pack", CODES, bits=8, radix=3), "either bits"),
    (node("Pack", CODES, radix=256, group_size=HUGE), "below 2 ** 63"),
    (node("Unpack", CODES, i64(HUGE), bits=8), "but axis -1 has 3"),
    (node("Unpack", CODES, i64(15), radix=3, group_size=5), "not 5 digits in base 3"),
    (node("DequantizePacked", CODES[0], format="q4", shape=[32]), "'gguf:q4_0'"),
    (node("DequantizePacked", CODES[0], format="gguf:q4_0", shape=[32]), "18 bytes"),
    (node(ML + "Scaler", X, offset=[1.0, 2.0]), "2 items for 3 features"),
    (node(ML + "ArrayFeatureExtractor", X, i64([3])), "out of range"),
    (node(ML + "FeatureVectorizer", X, inputdimensions=[HUGE]), "memory limit"),
    (node(ML + "LinearRegressor", X, coefficients=[1.0]), "1 coefficients"),
    (node(ML + "SVMRegressor", X, n_supports=HUGE), "support_vectors"),
    (node(ML + "OneHotEncoder", WORDS, cats_strings=["a"], zeros=0), "'b' is not one of its"),
    (node(ML + "ZipMap", X, classlabels_int64s=[1]), "as many columns"),
    (node(ML + "CastMap", {0: 1.0}, map_form="SPARSE", max_map=HUGE), "memory limit"),
    (node("RegexFullMatch", WORDS, pattern=r"(a)\1"), "not valid RE2"),
    (node("StringNormalizer", WORDS.reshape(2, 1)), "[C] or [1, C]"),
    (node("TfIdfVectorizer", WORDS, ngram_indexes=[HUGE], **GRAMS), "memory limit"),
    (node("TfIdfVectorizer", WORDS, ngram_indexes=[-1], **GRAMS), "none negative"),
    (node("DFT", SIGNAL, i64(HUGE)), "memory limit"),
    (node("DFT", SIGNAL, None, i64(-1)), "last axis"),
    (node("DFT", SIGNAL, onesided=1, inverse=1), "complex input"),
    (node("STFT", SIGNAL, i64(0)), "frame_step is 0"),
    (node("STFT", SIGNAL, i64(1), None, i64(9)), "do not fit"),
    (node("HannWindow", i64(HUGE)), "memory limit"),
    (node("MelWeightMatrix", i64(HUGE), i64(16), i64(8000), ONE, f32(99)), "memory limit"),
    (node("MelWeightMatrix", i64(4), i64(16), i64(8000), ONE, f32(9000)), "half of the sample"),
    (node("ai.onnx.preview.training.Adagrad", ONE, i64(0), X, X), "3 inputs for each"),
    (node(MS + "BiasGelu", X, np.ones(3, np.float16)), "mixes float32 with float16"),
    (node(MS + "Gelu", i64([1])), "cannot be int64"),
    (node(MS + "FusedGemm", X, X, transB=1, activation="Swish"), "'Relu'"),
    (node(MS + "FusedGemm", X, X, transB=1, activation="Elu"), "activation_alpha"),
    (node(MS + "QLinearAdd", CODES, ONE, ZERO, CODES.view("i1"), ONE, None, ONE), "mixes uint8"),
    (node(MS + "MatMulNBits", *BLOCKS, K=16, N=2, block_size=16), "B must hold 2 rows"),
    (node(MS + "MatMulNBits", *BLOCKS, K=16, N=HUGE, block_size=16), "memory limit"),
    (node(MS + "EmbedLayerNormalization", i64([[2]]), None, X, X, None, X[0], X[0]), "holds 2"),
    (node(MS + "Attention", TOKENS, PROJECTION, num_heads=1, do_rotary=1), "attribute 'do_rotary'"),
    (
        node(MS + "Attention", TOKENS, PROJECTION, *[None] * 4, i64(0), num_heads=1),
        "input 'past_sequence_length'",
    ),
    (
        node(MS + "MultiHeadAttention", *GROUPED, num_heads=1, outputs=4),
        "has 4 outputs, but the op gives 3",
    ),
    (node(MS + "GroupQueryAttention", *GROUPED, i64([2]), i64(2), **HEADS), "seqlens_k holds 2"),
    (node(MS + "GroupQueryAttention", *GROUPED, i64([1]), i64(HUGE), **HEADS), "too short"),
    (
        node(MS + "GroupQueryAttention", *GROUPED, i64([1]), i64(2), qk_output=1, **HEADS),
        "attribute 'qk_output'",
    ),
]


@pytest.mark.parametrize(("case", "cause"), INVALID, ids=[case.op for case, _ in INVALID])
def test_is_refused(case, cause, engine):
    with pytest.raises(GraphrunError, match=re.escape(cause)):
        case.run(engine)
