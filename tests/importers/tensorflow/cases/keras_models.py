"""Keras 3 models of one input, each as a list of layers."""

import keras
from keras import layers as L

IMAGES, STEPS, TOKENS = "f:n,h,w,4", "f:n,t,6", "i:n,t"
ACTIVATIONS = """celu elu exponential gelu glu hard_shrink hard_sigmoid hard_silu hard_tanh
    leaky_relu log_sigmoid log_softmax mish relu6 selu silu soft_shrink softmax softplus softsign
    squareplus tanh_shrink"""


def attention(**options):
    layer = L.MultiHeadAttention(2, 4)
    return lambda x: layer(x, x, **options)


def masked():
    return L.Embedding(4, 6, mask_zero=True)


LAYERS = {
    "stateful lstm": ("f:2,t,6", lambda: [L.LSTM(3, stateful=True)]),
    "seeded dropout": (STEPS, lambda: [lambda x: L.Dropout(0.4, seed=3)(x, training=True)]),
    "attention": (STEPS, lambda: [attention(), L.LayerNormalization()]),
    "causal attention": (TOKENS, lambda: [masked(), attention(use_causal_mask=True)]),
    "attention scores": (STEPS, lambda: [attention(return_attention_scores=True)]),
    "grouped attention": (STEPS, lambda: [lambda x: L.GroupQueryAttention(4, 4, 2)(x, x)]),
    "dot attention": (STEPS, lambda: [lambda x: L.Attention(use_scale=True)([x, x])]),
    "additive attention": (STEPS, lambda: [lambda x: L.AdditiveAttention()([x, x])]),
    "lstm": (STEPS, lambda: [L.LSTM(5, return_sequences=True), L.LSTM(3, return_state=True)]),
    "gru": (STEPS, lambda: [L.GRU(5, return_sequences=True), L.GRU(3, reset_after=False)]),
    "backward rnn": (STEPS, lambda: [L.SimpleRNN(3, go_backwards=True), L.Dense(2)]),
    "unrolled lstm": ("f:n,4,6", lambda: [L.LSTM(3, unroll=True)]),
    "masked lstm": (TOKENS, lambda: [masked(), L.Bidirectional(L.LSTM(3, return_sequences=True))]),
    "masked gru": (TOKENS, lambda: [masked(), L.GRU(3)]),
    "rnn, conv": (STEPS, lambda: [L.GRU(4, return_sequences=True), L.Conv1D(2, 3, groups=2)]),
    "conv lstm": ("f:n,t,5,5,2", lambda: [L.ConvLSTM2D(2, 3)]),
    "time distributed": ("f:n,3,6", lambda: [L.TimeDistributed(L.Dense(2))]),
    "causal conv": (STEPS, lambda: [L.Conv1D(3, 2, dilation_rate=2, padding="causal")]),
    "conv 1d": (STEPS, lambda: [L.SeparableConv1D(3, 2), L.MaxPool1D(), L.Conv1DTranspose(2, 3)]),
    "dilated": (IMAGES, lambda: [L.Conv2D(3, 3, dilation_rate=(2, 3), padding="same")]),
    "dilated depthwise": (IMAGES, lambda: [L.DepthwiseConv2D(2, dilation_rate=2)]),
    "separable": (IMAGES, lambda: [L.SeparableConv2D(3, 3, 2, "same", depth_multiplier=2)]),
    "transposed": (IMAGES, lambda: [L.Conv2DTranspose(3, 3, 2, "same"), L.Conv2DTranspose(2, 2)]),
    "3d": ("f:n,h,w,t,2", lambda: [L.Conv3D(2, 2), L.AvgPool3D(2), L.Conv3DTranspose(2, 2, 2)]),
    "pools": (IMAGES, lambda: [L.AvgPool2D(3, 2, "same"), L.MaxPool2D(2, 3, "same")]),
    "global pool": (IMAGES, lambda: [L.GlobalMaxPool2D(), L.RepeatVector(2), L.Flatten()]),
    "upsampling": (IMAGES, lambda: [L.UpSampling2D(), L.UpSampling2D(interpolation="bilinear")]),
    "crop and pad": (IMAGES, lambda: [L.ZeroPadding2D((1, 2)), L.Cropping2D(((0, 1), (2, 1)))]),
    "preprocessing": (IMAGES, lambda: [L.Resizing(5, 6), L.Rescaling(2, 1), L.CenterCrop(3, 3)]),
    "dropout": (IMAGES, lambda: [L.GaussianNoise(1), L.Dropout(0.5), L.Conv2D(2, 1)]),
    "normalization": (
        IMAGES,
        lambda: [L.BatchNormalization(), L.GroupNormalization(2), L.UnitNormalization()],
    ),
    "rms, prelu": ("f:n,6", lambda: [L.RMSNormalization(), L.PReLU(), L.ReLU(1.0, 0.1, 0.2)]),
    "einsum dense": (STEPS, lambda: [L.EinsumDense("abc,cde->abde", (None, 2, 3), bias_axes="e")]),
    "activations": (STEPS, lambda: [lambda x: [L.Activation(a)(x) for a in ACTIVATIONS.split()]]),
    "lookup": (TOKENS, lambda: [L.IntegerLookup(vocabulary=[3, 1]), masked()]),
    "multi-hot lookup": (
        "i:n,3",
        lambda: [L.IntegerLookup(vocabulary=[2, 0], output_mode="multi_hot")],
    ),
    "one hot": ("i:n,3", lambda: [L.CategoryEncoding(4, "count")]),
    "spectrogram": ("f:n,64", lambda: [lambda x: keras.ops.stft(x, 16, 8, 16)]),
}
LAYERS["mobilenet"] = (
    "f:n,96,96,3",
    lambda: [
        keras.applications.MobileNetV3Small(
            (96, 96, 3), weights=None, classes=10, classifier_activation=None
        )
    ],
)
# The others would make the stored cases too large.
STORED = ("stateful lstm", "seeded dropout", "masked gru", "dilated", "multi-hot lookup")
