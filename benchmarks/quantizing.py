"""Quantize DistilBERT and ResNet-50 on 100 samples, and test the results on other samples.

    python benchmarks/quantizing.py FOLDER [distilbert] [resnet50]

The models and the data are fetched into FOLDER, once. The photos come from Debian's packages, so
that step needs `apt-get` and `dpkg-deb`. See docs/quantize.md for the figures.
"""

import argparse
import io
import json
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image, ImageOps
from sources import Feeds, exported, pixels

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# Sentences from Amazon reviews, which the model was not trained on. Hutto and Gilbert, 2014.
REVIEWS = "vaderSentiment==3.3.2", "hutto_ICWSM_2014/amazonReviewSnippets_GroundTruth.txt"
PHOTO_PACKAGES = "tuxpaint-stamps-default", "mate-backgrounds", "lomiri-wallpapers-16.04"
STAMPS = "animals", "food", "hobbies", "household", "medical", "plants", "sports", "vehicles"
GIVEN, TESTED = 100, 300
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def build_distilbert(folder: Path) -> list[Feeds]:
    """Export the model with a free batch and length, and tokenize the sentences."""
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(DISTILBERT)
    names = ["input_ids", "attention_mask"]
    example = tokenizer(["a fine film it is", "bad"], return_tensors="pt", padding=True)
    torch.onnx.export(
        AutoModelForSequenceClassification.from_pretrained(DISTILBERT).eval(),
        tuple(example[name] for name in names),
        folder / "model.onnx",
        input_names=names,
        output_names=["logits"],
        dynamic_axes={name: {0: "batch", 1: "length"} for name in names},
        opset_version=17,
        dynamo=False,
    )
    tokens = (tokenizer([sentence], return_tensors="np") for sentence in sentences())
    return [{name: each[name] for name in names} for each in tokens]


def sentences() -> list[str]:
    with tempfile.TemporaryDirectory() as downloads:
        options = ["--quiet", "--no-deps", "--no-binary=vaderSentiment", "--dest", downloads]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, REVIEWS[0]], check=True)
        with tarfile.open(next(Path(downloads).iterdir())) as outer:
            inner = next(x for x in outer if x.name.endswith("hutto_ICWSM_2014.tar.gz"))
            with tarfile.open(fileobj=io.BytesIO(outer.extractfile(inner).read())) as corpus:
                lines = corpus.extractfile(REVIEWS[1]).read().decode("latin1").splitlines()
    return sorted({line.split("\t")[2].strip() for line in lines if line.count("\t") >= 2})


def build_resnet50(folder: Path) -> list[Feeds]:
    """Export the model, and read each photo once: objects cut out on white, and landscapes."""
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    (folder / "model.onnx").write_bytes(exported(model, pixels(), dynamo=True).model)
    with tempfile.TemporaryDirectory() as downloads:
        subprocess.run(["apt-get", "download", *PHOTO_PACKAGES], cwd=downloads, check=True)
        for package in list(Path(downloads).glob("*.deb")):
            subprocess.run(["dpkg-deb", "--extract", package, downloads], check=True)
        share = Path(downloads, "usr/share")
        paths = [x for kind in STAMPS for x in (share / "tuxpaint/stamps" / kind).rglob("*.png")]
        paths += [x for x in (share / "backgrounds").rglob("*.jpg") if not x.is_symlink()]
        unwanted = "cartoon", "mirror", "abstract", "desktop"
        return [photo(x) for x in sorted(paths) if not any(word in str(x) for word in unwanted)]


def photo(path: Path) -> Feeds:
    image = Image.open(path).convert("RGBA")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    if path.suffix == ".png":
        image = ImageOps.pad(image, (224, 224), color="white")
    values = (np.float32(ImageOps.fit(image, (224, 224))) / 255 - MEAN) / STD
    return {"pixel_values": values.transpose(2, 0, 1)[None]}


def prepare(name: str, folder: Path) -> None:
    """Write the model, the samples to give to quantize, and other samples to test on."""
    folder.mkdir(parents=True, exist_ok=True)
    samples = BUILDERS[name](folder)
    order = np.random.default_rng(1).permutation(len(samples))
    for part, numbers in (("given", order[:GIVEN]), ("tested", order[GIVEN : GIVEN + TESTED])):
        (folder / part).mkdir(exist_ok=True)
        for number in numbers:
            np.savez(folder / part / f"{number}.npz", **samples[number])


def labels(model: Path, samples: list[Feeds]) -> np.ndarray:
    session = onnxruntime.InferenceSession(model)
    return np.array([session.run(None, feeds)[0].argmax() for feeds in samples])


def measure(name: str, folder: Path, peer: bool) -> None:
    source, target = folder / "model.onnx", folder / "int8.onnx"
    options = ["--to", "int8", "-i", folder / "given", "--min-agreement", "99%", "--json"]
    start = time.perf_counter()
    command = [sys.executable, "-m", "graphrun", "quantize", source, target, *options]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    seconds = time.perf_counter() - start
    times = {x: round(each["after"] / each["before"], 2) for x, each in report["seconds"].items()}
    print(f"{name}: {seconds:.0f} s; weights {report['weights']}; arithmetic {report['nodes']}")
    print(f"  time over float32's: {times}")
    results = {"graphrun quantize": target}
    if peer:
        from onnxruntime.quantization import QuantType, quantize_dynamic

        kind = QuantType.QUInt8 if name == "resnet50" else QuantType.QInt8
        results["quantize_dynamic"] = folder / "dynamic.onnx"
        quantize_dynamic(source, folder / "dynamic.onnx", weight_type=kind)
    samples = [dict(np.load(path)) for path in sorted((folder / "tested").iterdir())]
    expected = labels(source, samples)
    for tool, path in results.items():
        same, size = (labels(path, samples) == expected).sum(), path.stat().st_size
        print(
            f"  {tool}: {size / source.stat().st_size:.3f} of the size, and keeps {same} of "
            f"{len(samples)} other labels ({same / len(samples):.1%})"
        )


BUILDERS = {"distilbert": build_distilbert, "resnet50": build_resnet50}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(BUILDERS)}; by default both")
    parser.add_argument("--peer", action="store_true", help="add onnxruntime's quantize_dynamic")
    arguments = parser.parse_args()
    for each in arguments.models or BUILDERS:
        if not (arguments.folder / each / "tested").exists():
            prepare(each, arguments.folder / each)
        measure(each, arguments.folder / each, arguments.peer)
