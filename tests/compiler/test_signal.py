import numpy as np
import pytest

from graphrun import GraphrunError
from tests.compiler.general import count_general_blocks
from tests.compiler.support import assert_close, check, models, node, noise

# Powers, products of all radices, primes, and twice a prime.
LENGTHS = [*range(2, 18), 22, 64, 97, 210, 400, 441, 514, 1024]


def test_stft_of_any_length(each_cpu):
    rng = np.random.default_rng(0)
    compiled, reference = models(
        [node("STFT", "x step window")], ["x", "step", "window"], threads=3
    )
    for length in (400, 22, 21, 97):
        feeds = {"x": noise(rng, 2, 700, 1), "step": np.array(9), "window": noise(rng, length)}
        assert_close(compiled.run(feeds)["y"], reference.run(feeds)["y"], 2e-7)


@pytest.mark.parametrize(
    ("parts", "inverse", "onesided"), [(1, 0, 1), (1, 1, 0), (2, 0, 0), (2, 1, 1)]
)
def test_a_free_length_takes_one_block(guard_pages, parts, inverse, onesided):
    rng = np.random.default_rng(0)
    feeds = [
        {
            "x": rng.standard_normal((rng.integers(20), rng.integers(2 * n) + 1, parts)),
            "n": np.array(n),
        }
        for n in [*LENGTHS, 1]
    ]
    dft = node("DFT", "x n", inverse=inverse, onesided=onesided)
    assert count_general_blocks([dft], feeds, tolerance=1e-14) == 1


@pytest.mark.parametrize("length", [1 << 17, 100_003])
def test_a_long_signal_is_rounded_only_once(length):
    x = noise(np.random.default_rng(0), 1, length, 1)
    y = models([node("DFT", "x", onesided=1)], ["x"])[0].run({"x": x})["y"]
    exact = np.fft.rfft(x[0, :, 0].astype("f8"))
    np.testing.assert_allclose(y[0, :, 0] + 1j * y[0, :, 1], exact, rtol=1e-7)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_any_axis_of_a_fixed_length(axis):
    x = noise(np.random.default_rng(0), 7, 6, 19, 2)
    assert "numpy" not in check([node("DFT", "x _ axis")], {"x": x}, {"axis": axis})


def test_an_inverse_of_float32(each_cpu):
    rng = np.random.default_rng(0)
    feeds = [{"x": 99 * noise(rng, 19, bins, 2)} for bins in (201, 2, 98)]
    assert count_general_blocks([node("DFT", "x", inverse=1, onesided=1)], feeds) == 1


def test_frames_keep_their_nan_and_their_silence_to_themselves():
    x = noise(np.random.default_rng(0), 4, 20).copy()
    x[1, 3], x[2] = np.nan, 0
    compiled, reference = models([node("STFT", "x step")], ["x"], {"step": 20})
    y = compiled.run({"x": x})["y"]
    assert_close(y, reference.run({"x": x})["y"])
    assert not y[2].any()


def test_a_short_frame_has_the_phases_that_numpy_gives_it():
    x = np.float32([[-3, 1] * 10, [2] * 20])
    y = models([node("STFT", "x step")], ["x"], {"step": 20})[0].run({"x": x})["y"]
    assert y.any(-1).all()
    assert (y[0, 0, [0, -1], 1] > 0).all()


@pytest.mark.parametrize("op", ["HannWindow", "HammingWindow", "BlackmanWindow"])
def test_a_window_of_any_size_takes_one_block(op):
    window = node(op, "n", periodic=int(op != "HannWindow"))
    assert count_general_blocks([window], [{"n": np.array(n)} for n in (400, 0, 1, 2, 33)]) == 1


def test_mel_filters_from_data(each_cpu):
    names, mel = "bands n rate low high", node("MelWeightMatrix", "bands n rate low high")
    cases = [(80, 400, 16000, 0, 8000), (9, 33, 8000, 125, 3800), (0, 1, 1, 0, 0), (3, 9, 10, 3, 2)]
    *feeds, faulty = (
        dict(zip(names.split(), map(np.array, case, ["i8"] * 3 + ["f4"] * 2), strict=True))
        for case in cases
    )
    assert count_general_blocks([mel], feeds) == 1
    with pytest.raises(GraphrunError, match="its edges must rise"):
        models([mel], faulty)[0].run(faulty)


def fourier_filters(rng, length):
    """A window times the cosines and the negated sines, as PyTorch's `stft` is imported."""
    waves = np.fft.rfft(np.eye(length)).T
    return np.concatenate([waves.real, waves.imag])[:, None].astype("f4") * noise(rng, length)


@pytest.mark.parametrize("length", [400, 315])
def test_a_conv_with_fourier_filters_runs_as_an_fft(length):
    rng = np.random.default_rng(0)
    conv, w = [node("Conv", "x w", strides=[70])], {"w": fourier_filters(rng, length)}
    feeds = [{"x": noise(rng, *shape)} for shape in ((2, 1, 2000), (1, 1, length), (0, 1, 500))]
    assert "fourier_transform" in " ".join(check(conv, feeds[0], w))
    assert count_general_blocks(conv, feeds, w) == 1


@pytest.mark.parametrize("change", ["weight", "order", "bias", "pads", "dilations", "auto_pad"])
def test_a_conv_that_is_nearly_an_stft_stays_a_conv(change):
    rng = np.random.default_rng(0)
    constants = {"w": fourier_filters(rng, 400)}
    if change == "weight":
        constants["w"][-7, 0, 11] += 1e-5
    elif change == "order":
        constants["w"][201:] *= -1
    elif change == "bias":
        constants["bias"] = noise(rng, 402)
    settings = {"pads": [0, 90], "dilations": [2], "auto_pad": "SAME_UPPER"}
    given = {change: settings[change]} if change in settings else {}
    conv = node("Conv", " ".join(["x", *constants]), strides=[70], **given)
    assert "fourier" not in " ".join(check([conv], {"x": noise(rng, 1, 1, 900)}, constants))
