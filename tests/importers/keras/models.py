"""The models that `make_cases.py` saves, for Keras 2 and 3.

An input is `KIND:SIZES`, in which `n` and `t` are free. The kinds are `f` (float32), `d` (float64),
`u` (uint8), and `i` (int32) and `m` (float32), which have some steps of zeros.
"""

import numpy as np

FIRST = {"data_format": "channels_first"}
ALL = {"return_sequences": True, "return_state": True}


def branches(keras, tf, version):
    """Give triples of a title, the inputs, and functions of those inputs or layers."""
    yield from _layers(keras.layers, version)
    yield from _recurrent(keras.layers, version)
    yield from _masks(keras.layers, version)
    yield from _keras_ops(keras.ops) if version == 3 else _tensorflow_ops(tf)


def _chain(*layers):
    def build(x):
        for layer in layers:
            x = layer(x)
        return x

    return build


def _layers(L, version):
    def only(wanted, build):
        return build() if version == wanted else []

    names = "linear elu exponential gelu hard_sigmoid mish relu selu sigmoid softmax softplus "
    names += "softsign swish tanh "
    if version == 3:
        names += """celu glu hard_shrink hard_swish hard_tanh leaky_relu log_sigmoid log_softmax
        relu6 soft_shrink sparse_plus sparse_sigmoid squareplus tanh_shrink"""
    yield "activations", "f:n,3,4", [
        *map(L.Activation, names.split()),
        *(L.ReLU(), L.ReLU(1.5), L.ReLU(negative_slope=0.1), L.ReLU(2, 0.2, 0.5)),
        *(L.ReLU(threshold=1), L.LeakyReLU(0.15), L.ELU(0.7), L.PReLU(), L.PReLU(shared_axes=[1])),
        *(L.Softmax(), L.Softmax(1), L.Softmax([1, 2])),
        *only(2, lambda: [L.ThresholdedReLU(0.7)]),
    ]  # fmt: skip
    yield "core", "f:n,3,4", [
        *(L.Dense(5, "relu"), L.Dense(2, use_bias=False), L.Identity(), L.Dropout(0.5)),
        L.EinsumDense("abc,cde->abde", (3, 2, 5), "tanh", "d"),
        L.EinsumDense("...c,cd->...d", 5, bias_axes="d"),
        L.EinsumDense("ab...,bd->ad...", 5, bias_axes="d"),
        *(L.AlphaDropout(0.5), L.GaussianDropout(0.5), L.GaussianNoise(1)),
        *(L.SpatialDropout1D(0.5), L.ActivityRegularization(0.1), L.TimeDistributed(L.Dense(2))),
        *(L.Flatten(), L.Flatten(**FIRST), L.Reshape((2, -1)), L.Permute((2, 1))),
        _chain(L.Flatten(), L.RepeatVector(2)),
    ]  # fmt: skip
    if version == 3:  # tf_keras cannot build it beside Keras 3.
        yield "spectral", "f:n,4", [L.SpectralNormalization(L.Dense(3))]
    yield "normalization", "f:n,4,3,6", [
        *(L.BatchNormalization(), L.BatchNormalization(1, epsilon=0.1, center=False)),
        *(L.BatchNormalization(2, scale=False), L.BatchNormalization(scale=False)),
        *(L.LayerNormalization(epsilon=0.1), L.LayerNormalization([2, 3], center=False)),
        *(L.LayerNormalization(1), L.LayerNormalization([1, 3]), L.LayerNormalization(scale=False)),
        *(L.GroupNormalization(2, epsilon=0.1), L.GroupNormalization(-1, center=False)),
        *(L.UnitNormalization(), L.UnitNormalization([1, 2])),
        *only(2, lambda: [L.BatchNormalization([1, 3]), L.BatchNormalization(renorm=False)]),
        *only(3, lambda: [L.RMSNormalization(epsilon=0.1), L.LayerNormalization(rms_scaling=True)]),
        *only(3, lambda: [L.GroupNormalization(2, 1)]),
    ]  # fmt: skip
    for rank, spec in ((1, "f:n,t,4"), (2, "f:n,7,t,4"), (3, "f:n,4,5,6,4")):
        yield f"windows{rank}", spec, _windows(L, rank, version)
    yield "channels first", "f:n,4,6,5", [
        *(L.ZeroPadding2D(((1, 0), (2, 3)), **FIRST), L.Cropping2D((1, 2), **FIRST)),
        *(L.UpSampling2D((2, 3), **FIRST), L.GlobalMaxPooling2D(**FIRST)),
        *only(3, lambda: [
            L.Conv2D(3, 2, **FIRST), L.Conv2DTranspose(3, 2, 2, **FIRST),
            L.MaxPooling2D(**FIRST), L.Resizing(4, 7, **FIRST), L.CenterCrop(3, 2, **FIRST),
        ]),
    ]  # fmt: skip
    yield "one axis", "f:n,8,3", [
        L.Conv1D(2, 3, padding="causal", dilation_rate=2),
        *only(2, lambda: [L.LocallyConnected1D(2, 3, 2, activation="relu")]),
    ]  # fmt: skip
    methods = "nearest bilinear bicubic lanczos3 lanczos5"
    methods += " area gaussian mitchellcubic" * (version == 2)
    yield "images", "f:n,6,9,3", [
        *(L.Resizing(4, 11, method) for method in methods.split()),
        *(L.Resizing(4, 4, crop_to_aspect_ratio=True), L.CenterCrop(3, 4), L.CenterCrop(8, 5)),
        *(L.UpSampling2D((2, 3), interpolation=name) for name in ("bilinear", "bicubic")),
        *(L.Rescaling(0.5, -1), L.Rescaling([1, 2, 3], [0.5, 0, 1]), L.SpatialDropout2D(0.5)),
        *(L.Normalization(), L.Normalization(None), L.Normalization((1, 3), invert=True)),
        *(L.Normalization(mean=[1, 2, 3], variance=[4, 0.5, 2]),
          L.Normalization(mean=1, variance=4)),
        *(L.RandomFlip(), L.RandomRotation(0.3), L.RandomZoom(0.3), L.RandomContrast(0.3)),
        *(L.RandomBrightness(0.3), L.RandomTranslation(0.3, 0.3)),
        *only(2, lambda: [
            L.RandomCrop(4, 4), L.RandomHeight(0.3), L.RandomWidth(0.3),
            L.LocallyConnected2D(2, (2, 3), (2, 3)),
        ]),
        *only(3, lambda: [
            L.Resizing(3, 4, antialias=True), L.Resizing(3, 4, "bicubic", antialias=True),
            L.Resizing(5, 4, pad_to_aspect_ratio=True, fill_value=2.0), L.RandomCrop(6, 9),
            L.RandomColorDegeneration(0.5), L.RandomColorJitter(brightness_factor=0.5),
            L.RandomElasticTransform(), L.RandomErasing(), L.RandomGaussianBlur(),
            L.RandomGrayscale(), L.RandomHue(0.5), L.RandomInvert(), L.RandomPerspective(),
            L.RandomPosterization(4), L.RandomSaturation(0.5), L.RandomSharpness(0.5),
            L.RandomShear(0.3, 0.3), L.AugMix(), L.CutMix(), L.MixUp(), L.RandAugment(),
            L.Solarization(0.5, 0.5),
        ]),
    ]  # fmt: skip
    yield "free images", "u:n,t,8,3", [
        *(L.Rescaling(0.5), L.CenterCrop(7, 4), L.Resizing(4, 4, crop_to_aspect_ratio=True)),
        L.RandomFlip(),
    ]  # fmt: skip
    modes = ("int", "one_hot", "multi_hot", "count")
    yield "bins", "f:n,1", [L.Discretization([-1.0, 0.0, 1.5], output_mode=x) for x in modes]
    yield "categories", "i:n,5", [
        *(L.CategoryEncoding(7, mode) for mode in modes[2:]), L.Embedding(6, 3),
    ]  # fmt: skip
    yield "lookups", "i:n,5", [
        L.IntegerLookup(vocabulary=[4, 2]),
        L.IntegerLookup(vocabulary=[4, 2], num_oov_indices=2, mask_token=0),
        L.IntegerLookup(6, 1, 0, vocabulary=[4, 2], output_mode="count", pad_to_max_tokens=True),
    ]  # fmt: skip
    merges = (L.Add, L.Subtract, L.Multiply, L.Average, L.Maximum, L.Minimum, L.Concatenate)
    yield "merging", "f:n,3,4 f:n,3,4 f:n,4", [
        *(lambda x, y, z, kind=kind: kind()([x, y]) for kind in merges),
        lambda x, y, z: L.Average()([x, y, z]),
        lambda x, y, z: L.Concatenate(1)([x, y]),
        lambda x, y, z: L.Dot(1)([x, y]),
        lambda x, y, z: L.Dot((2, 1), normalize=True)([x, z]),
        lambda x, y, z: L.Dot(-1)([z, z]),
    ]  # fmt: skip
    scores, heads = {"return_attention_scores": True}, L.MultiHeadAttention
    yield "attention", "f:n,t,4 f:n,5,4 f:n,5,4", [
        lambda q, v, k: L.Attention(use_scale=True)([q, v, k], **scores),
        lambda q, v, k: L.Attention(True, "concat")([q, v], use_causal_mask=True),
        lambda q, v, k: L.AdditiveAttention()([q, v, k]),
        lambda q, v, k: heads(2, 3, 5, output_shape=(2, 3))(q, v, k, **scores),
        lambda q, v, k: heads(2, 3, use_bias=False)(q, v, use_causal_mask=True),
        lambda q, v, k: heads(2, 3)(q, v, attention_mask=L.Dot(2)([q, k]) > 0),
        *only(3, lambda: [
            lambda q, v, k: heads(2, 3, use_gate=True, sliding_window=2)(q, q),
            lambda q, v, k: L.GroupQueryAttention(3, 4, 2)(q, v, k, use_causal_mask=True),
            lambda q, v, k: L.GroupQueryAttention(3, 4, 2, use_gate=True)(q, v, **scores),
        ]),
    ]  # fmt: skip
    yield "attention over images", "f:n,3,2,4", [
        lambda x, axes=axes: heads(2, 3, attention_axes=axes)(x, x, **scores)
        for axes in (None, (1,), (2,))
    ]  # fmt: skip


def _windows(L, rank, version):
    def kind(name):
        return getattr(L, name.format(rank))

    size, steps = (3, 2, 2)[:rank], (2, 3, 1)[:rank]
    conv, transposed = kind("Conv{}D"), kind("Conv{}DTranspose")
    margins = ((1, 2), (0, 1), (2, 0))[:rank] if rank > 1 else (1, 2)
    layers = [
        conv(3, size, steps, "same", activation="relu"),
        conv(2, size, dilation_rate=2 if rank < 3 else 1, use_bias=False),
        transposed(3, size, steps, "same", activation="tanh"),
        transposed(2, size, steps),
        transposed(2, size, 2, "same", output_padding=1),
        transposed(2, size, 2, output_padding=0, use_bias=False),
        kind("MaxPooling{}D")(size, steps, "same"),
        kind("AveragePooling{}D")(size, steps, "same"),
        kind("AveragePooling{}D")(2),
        kind("GlobalMaxPooling{}D")(),
        kind("GlobalAveragePooling{}D")(keepdims=True),
        kind("ZeroPadding{}D")(margins),
        kind("Cropping{}D")(margins),
        kind("UpSampling{}D")(size if rank > 1 else 3),
    ]
    if rank == 3:
        layers.append(L.SpatialDropout3D(0.5))
    else:
        layers += [
            conv(6, size, groups=2),
            transposed(2, size, dilation_rate=2, padding="same"),
            kind("DepthwiseConv{}D")(size, 2, "same", depth_multiplier=2),
            kind("SeparableConv{}D")(3, size, dilation_rate=2, depth_multiplier=2),
        ]
    if version == 3:
        fixed = L.Reshape((*(4, 6, 2)[:rank], -1))
        start = _chain(L.GlobalAveragePooling1D() if rank == 1 else kind("GlobalMaxPooling{}D")())
        for name in ("AdaptiveMaxPooling{}D", "AdaptiveAveragePooling{}D"):
            layers.append(_chain(start, L.Dense(96), fixed, kind(name)(2)))
    return layers


def _recurrent_layers(L):
    return [
        L.LSTM(3, **ALL),
        L.LSTM(3, "relu", "hard_sigmoid", use_bias=False, go_backwards=True, **ALL),
        L.LSTM(3, "linear", "hard_sigmoid"),
        L.LSTM(3, "selu", **ALL),
        L.GRU(3, go_backwards=True),
        L.GRU(3, "softsign", reset_after=False, **ALL),
        L.GRU(3, "swish", **ALL),
        L.GRU(3, "elu", reset_after=False, go_backwards=True),
        L.SimpleRNN(3, **ALL),
        L.SimpleRNN(3, "softmax", use_bias=False),
        L.RNN(L.GRUCell(3), zero_output_for_mask=True, return_sequences=True),
        L.RNN([L.LSTMCell(2), L.SimpleRNNCell(4), L.LSTMCell(3)], return_sequences=True),
        L.Bidirectional(L.LSTM(3, **ALL)),
        L.Bidirectional(L.GRU(3), "ave"),
        L.Bidirectional(L.SimpleRNN(3, return_sequences=True), None),
        L.Bidirectional(L.GRU(3), "mul", backward_layer=L.LSTM(3, go_backwards=True)),
        L.Bidirectional(L.LSTM(2, return_sequences=True), "sum"),
    ]


def _recurrent(L, version):
    def some_steps(x):
        return L.Flatten()(L.Dense(1)(x)) > 0.5

    # Keras 2 is slow to build these layers, so it gets fewer of them.
    masked = _recurrent_layers(L)[:: 1 if version == 3 else 2]
    yield "recurrent", "f:n,t,4", _recurrent_layers(L)[:: 1 if version == 3 else -5]
    yield "masked recurrent", "m:n,t,4", [_chain(L.Masking(), x) for x in masked]
    yield "initial states and masks", "m:n,t,4 f:n,3 f:n,3", [
        lambda x, h, c: L.LSTM(3, **ALL)(x, initial_state=[h, c]),
        lambda x, h, c: L.GRU(3, **ALL)(L.Masking()(x), initial_state=h),
        lambda x, h, c: L.LSTM(3, "elu", **ALL)(L.Masking()(x), initial_state=[h, c]),
        lambda x, h, c: L.Bidirectional(L.GRU(3))(x, initial_state=[h, c]),
        lambda x, h, c: L.Bidirectional(L.GRU(3, **ALL))(L.Masking()(x), initial_state=[h, c]),
        lambda x, h, c: L.LSTM(3, **ALL)(x, initial_state=[h, c], mask=some_steps(x)),
        lambda x, h, c: L.GRU(3, "elu", **ALL)(x, initial_state=h, mask=some_steps(x)),
        lambda x, h, c: L.Bidirectional(L.GRU(3))(x, initial_state=[h, c], mask=some_steps(x)),
    ][: None if version == 3 else 4]  # fmt: skip
    yield "stateful", "f:2,t,4", [
        *(L.LSTM(3, stateful=True), L.GRU(3, "elu", stateful=True, **ALL)),
        L.Bidirectional(L.LSTM(2, stateful=True)),
    ]  # fmt: skip
    yield "convolutional cells 2", "f:n,t,5,4,2", [
        L.ConvLSTM2D(3, (3, 2), padding="same", return_sequences=True),
        L.Bidirectional(L.ConvLSTM2D(2, 2, dilation_rate=2)),
        L.TimeDistributed(L.Conv2D(2, 2)),
    ]  # fmt: skip
    if version == 3:
        yield "convolutional cells 1", "f:n,t,5,2", [L.ConvLSTM1D(2, 3, 2, **ALL)]
        yield "convolutional cells 3", "f:n,3,3,4,3,2", [L.ConvLSTM3D(2, 2, use_bias=False)]
        yield "stateful convolutional", "f:2,3,4,4,2", [L.ConvLSTM2D(2, 2, stateful=True)]
    else:
        yield "time major", "f:n,5,4", [L.LSTM(3, time_major=True, return_sequences=True)]


def _masks(L, version):
    """A mean over the steps shows whether the layer before it passed its mask on, and which."""
    passing = [
        *(L.Dense(3), L.Activation("tanh"), L.ReLU(), L.LeakyReLU(), L.ELU(), L.PReLU()),
        *(L.Dropout(0.5), L.SpatialDropout1D(0.5), L.GaussianNoise(1), L.Identity()),
        *(L.BatchNormalization(), L.LayerNormalization(), L.UnitNormalization()),
        *(L.Rescaling(2, 1), L.Normalization(mean=1, variance=2)),
        *(L.Conv1D(2, 1), L.MaxPooling1D(1), L.Reshape((6, 4)), L.Permute((1, 2))),
        *(L.EinsumDense("abc,cd->abd", (6, 2)), L.TimeDistributed(L.Dense(2)), lambda x: x * 2 + 1),
        *(L.GRU(2, return_sequences=True), L.Bidirectional(L.GRU(2, return_sequences=True))),
        L.Bidirectional(L.GRU(2, return_sequences=True), "sum"),
        *([L.RMSNormalization(), L.GroupNormalization(2)] if version == 3 else []),
    ]
    mean = L.GlobalAveragePooling1D
    yield "masks", "i:n,6", [_chain(L.Embedding(6, 4, mask_zero=True), x, mean()) for x in passing]

    def merged(combine, masks_both=True):
        def build(first, second):
            x = L.Embedding(6, 4, mask_zero=True)(first)
            y = combine(x, L.Embedding(6, 4, mask_zero=masks_both)(L.Identity()(second)))
            return [y, mean()(y)]

        return build

    kinds = (L.Add, L.Multiply, L.Maximum, L.Concatenate, L.Attention, L.AdditiveAttention)
    combiners = [
        *(lambda x, y, kind=kind: kind()([x, y]) for kind in kinds),
        lambda x, y: L.Multiply()([y, x]),
        lambda x, y: L.Minimum()([y, x]),
        lambda x, y: L.MultiHeadAttention(2, 3)(x, y),
        lambda x, y: L.MultiHeadAttention(2, 3, dropout=0.1)(x, y, y, use_causal_mask=True),
        *([lambda x, y: L.GroupQueryAttention(3, 2, 1)(x, y)] if version == 3 else []),
    ]
    yield "two masks", "i:n,6 i:n,6", [merged(x, both) for both in (True, False) for x in combiners]
    yield "given masks", "f:n,6,4 i:n,6", [
        lambda x, ids: L.LSTM(2)(x, mask=ids > 0),
        lambda x, ids: mean()(x, mask=ids > 0),
        lambda x, ids: L.Softmax()(L.Dense(6)(L.Flatten()(x)), mask=ids > 2),
        lambda x, ids: L.Attention()([x, x], mask=[ids > 0, ids > 2]),
    ]  # fmt: skip
    yield "masked words", "i:n,4,5", [
        _chain(L.TimeDistributed(L.Embedding(6, 3)), L.TimeDistributed(L.GRU(2))),
        _chain(L.Embedding(6, 3, mask_zero=True), L.TimeDistributed(L.GRU(2))),
    ]  # fmt: skip


def _applied(module, names, *more):
    """Functions that apply each op of `module` to the model's inputs, and to `more`."""
    return [lambda *x, name=name: getattr(module, name)(*x, *more) for name in names.split()]


def _indexing():
    return [
        lambda x: x[:, 1],
        lambda x: x[..., ::-1],
        lambda x: x[:, None, 1:, -3:-1],
        lambda x: x[:, -1, ::2],
        lambda x: 2 - x / 3,
        lambda x: -(x**2) // 1.5,
        lambda x: x % 1.5 * np.arange(4, dtype="float32"),
        lambda x: (x > 0) & ~(x >= 1) | (x < -2),
    ]


def _keras_ops(ops):
    unary = """abs absolute arccos arccosh arcsin arcsinh arctan arctanh ceil copy cos cosh erf exp
        expm1 floor hard_sigmoid hard_silu hard_tanh log log10 log1p log2 log_sigmoid negative ravel
        reciprocal relu relu6 rsqrt selu sigmoid sign silu sin sinh softplus softsign sqrt square
        tan tanh round ones_like zeros_like leaky_relu elu gelu softmax log_softmax stop_gradient
        logical_not isfinite isinf isnan cumsum flip transpose argmax sum normalize"""
    binary = """add subtract multiply divide true_divide divide_no_nan floor_divide mod power
        maximum minimum equal not_equal greater greater_equal less less_equal logical_and logical_or
        logical_xor"""
    reductions = "all any max amax min amin mean prod sum logsumexp var std argmax argmin cumsum"
    yield "ops unary", "m:n,5,4", _applied(ops, unary)
    yield "ops binary", "m:n,5,4 m:n,5,4", _applied(ops, binary)
    yield "ops on integers", "i:n,5", [
        *_applied(ops, "add divide floor_divide", 2), lambda x: x * 0.5, ops.mean,
        lambda x: ops.sum(x > 2, 1), lambda x: ops.one_hot(x, 6, 1),
        lambda x: ops.cast(x, "float32"),
    ]  # fmt: skip
    yield "ops reducing", "m:n,5,4", _applied(ops, reductions, 1)
    yield "ops", "f:n,3,4", [
        *_indexing(),
        lambda x: ops.mean(x, (1, 2), keepdims=True),
        lambda x: ops.round(x, 1),
        lambda x: ops.clip(x, -1, 0.5),
        lambda x: ops.where(x > 0, x, 0.5),
        lambda x: ops.gelu(x, False),
        lambda x: ops.softmax(x, 1),
        lambda x: ops.norm(x, 1, 1),
        lambda x: ops.norm(x, axis=-1, keepdims=True),
        lambda x: list(ops.top_k(x, 2)),
        lambda x: ops.matmul(x, ops.swapaxes(x, 1, 2)),
        lambda x: ops.einsum("abc,adc->abd", x, x),
        lambda x: ops.reshape(x, (-1, 6, 2)),
        lambda x: ops.transpose(x, (0, 2, 1)),
        lambda x: ops.moveaxis(x, 0, -1),
        lambda x: ops.squeeze(ops.expand_dims(x, 1), 1),
        lambda x: ops.concatenate([x, x * 2], 1),
        lambda x: ops.stack([x, x * 2], -1),
        lambda x: ops.unstack(x, axis=1),
        lambda x: ops.split(x, 2, 2),
        lambda x: ops.split(x, [1, 3], 2),
        lambda x: ops.flip(x, 1),
        lambda x: ops.tile(x, (2, 1)),
        lambda x: ops.repeat(x, 2, 1),
        lambda x: ops.broadcast_to(ops.sum(x, 0), (2, 3, 4)),
        lambda x: ops.pad(x, ((0, 0), (1, 2), (0, 1)), constant_values=2),
        lambda x: ops.pad(x, ((0, 0), (1, 2), (0, 1)), "reflect"),
        lambda x: ops.take(x, np.array([2, 0]), 1),
    ]  # fmt: skip
    yield "ops on images", "f:n,4,6,4", [
        lambda x: ops.image.resize(x, (5, 3)),
        *_applied(ops, "depth_to_space space_to_depth", 2),
    ]  # fmt: skip


def _tensorflow_ops(tf):
    unary = """abs acos acosh asin asinh atan atanh ceil cos cosh erf exp expm1 floor log log1p
        log_sigmoid negative reciprocal round rsqrt sigmoid sign sin sinh softplus sqrt square tan
        tanh is_finite is_inf is_nan cumsum argmax l2_normalize reduce_sum"""
    binary = """add subtract multiply divide truediv divide_no_nan floordiv floormod pow maximum
        minimum equal not_equal greater greater_equal less less_equal squared_difference"""
    reductions = """reduce_max reduce_min reduce_mean reduce_prod reduce_sum reduce_logsumexp
        reduce_variance reduce_std argmax argmin cumsum l2_normalize"""
    yield "ops unary", "m:n,5,4", [
        *_applied(tf.math, unary),
        *_applied(tf.nn, "elu gelu relu relu6 selu silu softmax softsign leaky_relu log_softmax"),
        *_applied(tf, "identity stop_gradient ones_like zeros_like transpose shape norm"),
    ]  # fmt: skip
    yield "ops binary", "m:n,5,4 m:n,5,4", [
        *_applied(tf.math, binary),
        lambda x, y: x + y,
        lambda x, y: tf.math.logical_xor(x > 0, y > 0),
    ]  # fmt: skip
    yield "ops reducing", "m:n,5,4", _applied(tf.math, reductions, 1)
    yield "ops", "f:n,3,4", [
        *_indexing(),
        lambda x: [tf.reduce_all(x > -2, 1), tf.reduce_any(x > 2, [1, 2], keepdims=True)],
        lambda x: tf.cumsum(x, 1, exclusive=True, reverse=True),
        lambda x: tf.clip_by_value(x, -1, 0.5),
        lambda x: tf.where(x > 0, x, 0.5),
        lambda x: tf.nn.gelu(x, True),
        lambda x: tf.nn.leaky_relu(x, 0.05),
        lambda x: tf.norm(x, 1, 1),
        lambda x: list(tf.math.top_k(x, 2)),
        lambda x: tf.matmul(x, x, transpose_b=True),
        lambda x: tf.reshape(x, (tf.shape(x)[0], 6, 2)),
        lambda x: tf.transpose(x, (0, 2, 1)),
        lambda x: tf.squeeze(tf.expand_dims(x, 1), 1),
        lambda x: tf.concat([x, x * 2], 1),
        lambda x: tf.stack([x, x * 2], -1),
        lambda x: tf.unstack(x, axis=1),
        lambda x: tf.split(x, [1, 3], 2),
        lambda x: tf.reverse(x, [1]),
        lambda x: tf.tile(x, (1, 2, 1)),
        lambda x: tf.repeat(x, 2, 1),
        lambda x: tf.broadcast_to(x[:, :1], tf.shape(x)),
        lambda x: tf.pad(x, ((0, 0), (1, 2), (0, 1)), constant_values=2),
        lambda x: tf.pad(x, ((0, 0), (1, 2), (0, 1)), "SYMMETRIC"),
        lambda x: tf.gather(x, [2, 0], axis=1),
        lambda x: tf.one_hot(tf.cast(x, "int32"), 3),
    ]  # fmt: skip
    yield "ops on images", "f:n,4,6,4", [
        lambda x: tf.image.resize(x, (5, 3)),
        lambda x: tf.image.resize(x, tf.shape(x)[1:3] * 2, "nearest"),
        *_applied(tf.nn, "depth_to_space space_to_depth", 2),
    ]  # fmt: skip


def whole_models(keras, version):
    """Give triples of a title, the inputs, and a function that makes a model of those."""
    L = keras.layers

    def block(*first):
        return keras.Sequential([*first, L.Dense(4), L.BatchNormalization(), L.Dense(4)])

    def nested(x, y):
        inner, frozen = keras.Input((4,)), block()
        middle = L.BatchNormalization()(block(keras.Input((4,)))(frozen(inner)))
        tower = keras.Model(inner, [L.Dense(4, trainable=False)(middle), L.Dense(4)(middle)])
        frozen.trainable = False
        twice = L.Dense(4)
        return keras.Model([x, y], [L.Add()([*tower(x), tower(y)[1]]), twice(twice(y))])

    def fine_tuned(x):
        base = block(keras.Input((4,)))
        base.trainable = False
        base.layers[-1].trainable = True
        return keras.Sequential([x, base, L.Dense(2)])

    def shared_between_models(x):
        shared, first, second = L.Dense(4), keras.Input((4,)), keras.Input((4,))
        encoder = keras.Model(first, L.Dense(4)(shared(first)))
        decoder = keras.Model(second, L.Dense(4)(shared(second)))
        return keras.Model(x, decoder(encoder(x)))

    def by_keys(x, y):
        ends = {"b": keras.Input((4,), name="b"), "a": keras.Input((3,), name="a")}
        inner = keras.Model(ends, {"z": L.Dense(2)(ends["a"]), "y": L.Dense(5)(ends["b"])})
        results = inner({"b": x, "a": y})
        return keras.Model([x, y], L.Concatenate()([results["z"], results["y"]]))

    def masked_inside(x):
        inner = keras.Sequential([L.Dense(3), L.GRU(3, return_sequences=True)])
        return keras.Sequential([x, L.Embedding(6, 4, mask_zero=True), inner, L.LSTM(2)])

    def attention_blocks(x):
        words = L.Embedding(6, 4, mask_zero=True)(x)
        early, late = L.Dense(4)(L.Dense(4)(L.Dense(4)(words))), L.Dense(4)(words)
        dropped = L.Dropout(0.1)(words)
        y = L.Add()([words, L.MultiHeadAttention(2, 3)(dropped, dropped)])
        means = [L.GlobalAveragePooling1D()(part) for part in (early, late, y)]
        return keras.Model(x, L.Concatenate()([*means, L.GRU(2)(words)]))

    def adapted(x):
        lookup = L.IntegerLookup(output_mode="multi_hot")
        lookup.adapt([3, 3, 5, 1, 1, 1])
        return keras.Sequential([x, lookup])

    def graph_op(x):
        kind = keras.src.engine.base_layer.TensorFlowOpLayer
        node = {"name": "mean", "op": "Mean", "input": ["x", "axes"]}
        node["attr"] = {"T": {"type": "DT_FLOAT"}, "keep_dims": {"b": True}}
        return keras.Model(x, kind(node, "mean", {1: np.array([1], np.int32)})([x]))

    def applications(x):
        source = __import__(f"{keras.__name__}.src.applications", fromlist=["convnext"])
        y = source.convnext.StochasticDepth(0.5)(source.convnext.LayerScale(1e-6, 4)(x))
        return keras.Model(x, source.inception_resnet_v2.CustomScaleLayer(0.3)([x, y]))

    def sequential(*layers):
        return lambda x: keras.Sequential([x, *(build() for build in layers)])

    def convolutional(x):
        y = L.ReLU(6)(L.BatchNormalization()(L.Conv2D(4, 3, 2)(L.ZeroPadding2D()(x))))
        gates = L.Conv2D(4, 1, activation="sigmoid")(L.GlobalAveragePooling2D(keepdims=True)(y))
        y = L.Add()([y, L.DepthwiseConv2D(3, padding="same")(L.Multiply()([y, gates]))])
        y = L.Concatenate()([y, L.UpSampling2D()(L.MaxPooling2D()(y))])
        return keras.Model(x, L.Dense(2)(L.GlobalAveragePooling2D()(y)))

    yield "convolutional network", "f:n,8,8,3", convolutional
    yield "nested", "f:n,4 f:n,4", nested
    yield "fine-tuned", "f:n,4", fine_tuned
    yield "shared between models", "f:n,4", shared_between_models
    yield "dicts", "f:n,4 f:n,3", by_keys
    yield "masked inside", "i:n,t", masked_inside
    yield "masks around attention", "i:n,t", attention_blocks
    yield "applications", "f:n,4", applications
    yield "distributed model", "f:n,t,4", sequential(lambda: L.TimeDistributed(block()))
    yield "layer as activation", "f:n,4", sequential(lambda: L.Dense(3, L.LeakyReLU(0.1)))
    yield "float16", "f:n,4", sequential(lambda: L.Dense(3, dtype="mixed_float16"))
    yield "float64", "d:n,4", sequential(lambda: L.Dense(3, dtype="float64"))
    if version == 2:
        yield "ops as graph nodes", "f:n,3,4", graph_op
    else:
        yield "lookups adapted", "i:n,5", adapted
        steps = sequential(lambda: L.Pipeline([L.Rescaling(2.0), L.Normalization()]))
        yield "pipeline", "f:n,4", steps
