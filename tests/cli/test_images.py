"""Image files and folders of them as inputs."""

import json
import re

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from graphrun.cli import main

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
UNIT = PIXELS / 255


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(PIXELS).save("a.png")
    return tmp_path


def invoke(words, shape, dtype="float32", **more_inputs):
    graph = {
        "inputs": {"x": {"dtype": dtype, "shape": shape}, **more_inputs},
        "nodes": [{"op": "Identity", "inputs": ["x"], "outputs": ["y"]}],
        "outputs": ["y"],
    }
    with open("m.json", "w") as file:  # noqa: PTH123
        json.dump(graph, file)
    command, *rest = words.split()
    arguments = [command, "m.json", *rest, "--engine", "numpy"]
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def read(words, shape, dtype="float32", **more_inputs):
    result = invoke(f"run -o y.npy -i {words}", shape, dtype, **more_inputs)
    assert result.exit_code == 0, result.output
    return np.load("y.npy")


def photos(folder, *names):
    """Plain images whose brightness is their place in `names`."""
    for at, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (5 + at, 7), (at,) * 3).save(folder / name)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--normalize 0..1", UNIT),
        ("--normalize -1..1", UNIT * 2 - 1),
        ("--normalize 0..255", PIXELS),
        ("--normalize imagenet", (UNIT - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]),
        ("--mean 0.1,0.2,0.3 --std 0.5", (UNIT - [0.1, 0.2, 0.3]) / 0.5),
        ("--normalize 0..255 --mean 123,117,104", PIXELS - np.array([123, 117, 104])),
    ],
)
def test_scaling(flags, expected):
    np.testing.assert_allclose(read(f"a.png {flags}", [1, 6, 8, 3])[0], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (["n", 3, 6, 8], PIXELS.transpose(2, 0, 1)[None]),
        (["n", "num_channels", "h", "w"], PIXELS.transpose(2, 0, 1)[None]),
        ([3, 6, 8], PIXELS.transpose(2, 0, 1)),
        (["h", "w", 3], PIXELS),
        ([2, 6, 8, 3], np.stack([PIXELS] * 2)),
        (["n", 6, 8], np.asarray(Image.fromarray(PIXELS).convert("L"))[None]),
        ([1, 1, 6, 8], np.asarray(Image.fromarray(PIXELS).convert("L"))[None, None]),
        ([1, 6, 8, 4], np.dstack([PIXELS, np.full((6, 8), 255)])[None]),
    ],
)
def test_layout_follows_the_shape(shape, expected):
    np.testing.assert_array_equal(read("a.png", shape, "uint8"), expected.astype("u1"), strict=True)


def test_size_follows_the_shape():
    expected = Image.fromarray(PIXELS).resize((4, 5), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(read("a.png", [5, 4, 3], "uint8"), expected)
    assert read("a.png", [1, 3, 12, "width"], "uint8").shape == (1, 3, 12, 16)


def test_an_image_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6  # To be turned clockwise.
    Image.fromarray(np.rot90(PIXELS)).save("b.png", exif=exif)
    np.testing.assert_array_equal(read("b.png", ["h", "w", 3], "uint8"), PIXELS)


def test_16_bits_are_scaled_and_not_clipped():
    Image.fromarray(np.array([[0, 1000], [30000, 65535]], np.uint16)).save("b.png")
    values = read("b.png --normalize 0..1", [1, 1, 2, 2])
    np.testing.assert_allclose(values.ravel() * 65535, [0, 1000, 30000, 65535], rtol=1e-6)


def test_int8_takes_a_stated_offset():
    values = read("a.png --normalize 0..255 --mean 128", [6, 8, 3], "int8")
    np.testing.assert_array_equal(values, PIXELS.astype(int) - 128)


def test_an_image_goes_to_the_input_of_that_shape():
    size = {"dtype": "int64", "shape": [1, 2]}
    values = read("a.png -i size=[[6,8]]", [6, 8, 3], "uint8", size=size)
    np.testing.assert_array_equal(values, PIXELS)


@pytest.mark.parametrize("source", ["p", "x=p"])
@pytest.mark.parametrize("names", ["1.png 2.PNG 10.bmp", "cat/1.png cat/2.png dog/1.png"])
def test_a_folder_is_one_batch(source, names, folder):
    photos(folder / "p", *names.split())
    (folder / "p" / "labels.csv").write_text("cat\ncat\ndog\n")
    assert read(source, ["n", 3, 2, 2], "uint8")[:, 0, 0, 0].tolist() == [0, 1, 2]


def test_batch_runs_each_image_and_again_for_another_scaling(folder):
    photos(folder / "p", "a.png", "b.png")
    for scaling, expected in (("0..255", 1), ("0..1", 1 / 255)):
        result = invoke(f"batch p out --workers 1 --normalize {scaling}", [1, 3, 2, 2])
        assert "2 done" in result.output
        np.testing.assert_allclose(np.load("out/b.npz")["y"], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("words", "shape", "dtype", "message"),
    [
        ("a.png", [1, 3, 6, 8], "float32", "a.png: say how .* --normalize"),
        ("a.png", [1, 3, 6, 8], "int8", "--mean 128"),
        ("a.png --normalize 0..1", [1, 3, 6, 8], "uint8", "takes whole numbers"),
        ("a.png --normalize unit", [1, 3, 6, 8], "float32", "must be one of '0..1'"),
        ("a.png --mean 0.5", [1, 3, 6, 8], "float32", "both --mean and --std"),
        ("a.png --mean 127 --std 127", [1, 3, 6, 8], "float32", "add --normalize 0..255"),
        ("a.png --mean 0 --std 0", [1, 3, 6, 8], "float32", "greater than 0"),
        ("a.png --mean a --std 1", [1, 3, 6, 8], "float32", "--mean must be a number"),
        ("a.png --normalize imagenet", [1, 1, 6, 8], "float32", "has 1 channel"),
        ("a.png", [1, 784], "uint8", "--shape"),
        ("a.png", [1, 3, 3, 3], "uint8", "--shape"),
        ("p", [1, 3, 6, 8], "uint8", "2 images, .* `graphrun batch`"),
        ("p", ["n", 3, "h", "w"], "uint8", "b.png: its size is not that of 'a.png'"),
        ("cut.png", [1, 3, 6, 8], "uint8", "cut.png: the image cannot be decoded"),
        ("text.jpg", [1, 3, 6, 8], "uint8", "text.jpg: it is damaged"),
        ("film.gif", [1, 3, 6, 8], "uint8", "2 frames"),
        ("x.npy --normalize 0..1", [6, 8, 3], "float32", "only to image files"),
        ("x=x.npy --normalize 0..1", [6, 8, 3], "float32", "only to image files"),
    ],
)
def test_errors(words, shape, dtype, message, folder):
    photos(folder / "p", "a.png", "b.png")
    (folder / "cut.png").write_bytes((folder / "a.png").read_bytes()[:100])
    (folder / "text.jpg").write_text("not a photo")
    frames = [Image.new("L", (2, 2), shade) for shade in (0, 200)]
    frames[0].save("film.gif", save_all=True, append_images=frames[1:])
    np.save("x.npy", UNIT)
    result = invoke(f"run -i {words}", shape, dtype)
    assert result.exit_code == 2
    assert re.search(message, result.output), result.output
