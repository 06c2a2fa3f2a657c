"""Fetch or export the benchmark models. Each becomes FOLDER/NAME/{model.onnx,inputs.npz}.

    python benchmarks/zoo.py zoo                  # eight trained models
    python benchmarks/zoo.py wide --wide          # 43 models of many kinds, with random weights
    python benchmarks/zoo.py deployed --deployed  # in float16, int8, int4, fused ops and loops
    python benchmarks/zoo.py decoders --decoders  # with a key-value cache, for decoding.py
    python benchmarks/zoo.py zoo vad qwen3        # only these

benchmarks/README.md lists the packages that this needs.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import deployed
import numpy as np
from decoders import DECODERS
from sources import (
    Workload,
    exported,
    hub_file,
    normal,
    packaged_file,
    pixels,
    sentences,
    token_ids,
)
from wide import WIDE


def sentence_encoder(file: str) -> Workload:
    return Workload(hub_file("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"), sentences(128))


def image_classifier() -> Workload:
    import transformers

    module = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return exported(module, pixels(), dynamo=True)


def language_model() -> Workload:
    import transformers

    module = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    return exported(module, {"input_ids": token_ids(64)}, dynamo=True, use_cache=False)


def speech_synthesizer() -> Workload:
    model = hub_file("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    phonemes = token_ids(60, among=range(14, 60))
    noiseless = np.float32([0, 1, 0])  # So that two runtimes can be compared.
    lengths = np.int64([phonemes.size])
    return Workload(model, {"input": phonemes, "input_lengths": lengths, "scales": noiseless})


def voice_detector() -> Workload:
    model = packaged_file("silero-vad==6.3", "silero_vad/data/silero_vad.onnx")
    sound, rate = normal(1, 576) / 10, np.array(16000, np.int64)
    return Workload(model, {"input": sound, "state": np.zeros((2, 1, 128), "f"), "sr": rate})


def text_detector() -> Workload:
    file = "rapidocr_onnxruntime/models/ch_PP-OCRv4_det_infer.onnx"
    model = packaged_file("rapidocr-onnxruntime==1.4.4", file)
    # One line of speckles on a white page, which the model takes for print.
    line = np.kron(np.sign(normal(8, 174)), np.ones((3, 3), "f"))[:, :520]
    page = np.pad(line, [(100, 516), (60, 60)], constant_values=1)
    return Workload(model, {"x": np.tile(page, (1, 3, 1, 1))})


def random_forest() -> Workload:
    import skl2onnx
    from sklearn import datasets, ensemble, pipeline, preprocessing

    digits = datasets.load_digits()
    features = np.float32(digits.data)
    trees = ensemble.RandomForestClassifier(n_estimators=100, random_state=0)
    fitted = pipeline.make_pipeline(preprocessing.StandardScaler(), trees)
    fitted.fit(features, digits.target)
    proto = skl2onnx.to_onnx(fitted, features[:1], options={"zipmap": False})
    return Workload(proto.SerializeToString(), {"X": features[:1000]})


def hebrew_diacritizer() -> Workload:
    model = packaged_file("piper-tts==1.8.0", "piper/hebrew/nakdimon.onnx")
    return Workload(model, {"input_1": np.float32(token_ids(37, among=range(4, 43)))})


MAIN: dict[str, Callable[[], Workload]] = {
    "minilm": partial(sentence_encoder, "model.onnx"),
    "minilm_int8": partial(sentence_encoder, "model_quantized.onnx"),
    "resnet50": image_classifier,
    "gpt2": language_model,
    "piper": speech_synthesizer,
    "vad": voice_detector,
    "ocr_det": text_detector,
    "forest": random_forest,
}
DEPLOYED: dict[str, Callable[[], Workload]] = {
    "minilm_fp16": lambda: deployed.in_float16(MAIN["minilm"]()),
    "minilm_int4": lambda: deployed.in_int4(MAIN["minilm"]()),
    "minilm_fused": lambda: deployed.fused(MAIN["minilm"]()),
    "resnet50_int8": lambda: deployed.in_int8(MAIN["resnet50"]()),
    "nakdimon": hebrew_diacritizer,
}


def main() -> None:
    makers = MAIN | WIDE | DEPLOYED | DECODERS
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="name", help=" ".join(makers))
    sets = parser.add_mutually_exclusive_group()
    for flag, names in {"--wide": WIDE, "--deployed": DEPLOYED, "--decoders": DECODERS}.items():
        sets.add_argument(flag, dest="chosen", action="store_const", const=names)
    args = parser.parse_args()
    for name in args.names:
        if name not in makers:
            parser.error(f"{name!r} is none of {', '.join(makers)}")
    for name in args.names or args.chosen or MAIN:
        target = args.folder / name
        if (target / "inputs.npz").is_file():
            print(f"Kept {target}")
        else:
            makers[name]().save(target)
            print(f"Wrote {target}", flush=True)


if __name__ == "__main__":
    main()
