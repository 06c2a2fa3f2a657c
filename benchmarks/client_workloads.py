"""Libraries that are written for onnxruntime, each used as its own README shows.

A workload takes the folder for its files, loads its model, and gives the call that is timed.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

Call = Callable[[], Any]

_MINILM = "Xenova/all-MiniLM-L6-v2"
_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_SPOKEN = "The quick brown fox jumps over the lazy dog. Nobody knows why it does that every day."
_SENTENCES = [" ".join(_SPOKEN.split()[: 3 + count % 15]) + f" {count}" for count in range(64)]


def _exported(folder: Path, model: str, task: str) -> Path:
    target = folder / model.rpartition("/")[2]
    if not target.exists():
        from optimum.exporters.onnx import main_export

        main_export(model, draft := folder / "draft", task=task, do_validation=False)
        draft.rename(target)
    return target


def _whisper(folder: Path) -> Path:
    return _exported(folder, "openai/whisper-tiny", "automatic-speech-recognition-with-past")


def _minilm() -> str:
    from huggingface_hub import hf_hub_download

    for name in ("config", "special_tokens_map", "tokenizer", "tokenizer_config"):
        hf_hub_download(_MINILM, f"{name}.json")
    return str(Path(hf_hub_download(_MINILM, "onnx/model.onnx")).parents[1])


def _speech(folder: Path) -> np.ndarray:
    """A few seconds at 16 kHz, spoken once by a Piper voice."""
    if not (path := folder / "speech.npy").exists():
        import onnxruntime
        from huggingface_hub import hf_hub_download
        from kokoro_onnx.tokenizer import Tokenizer
        from scipy.signal import resample_poly

        download = partial(hf_hub_download, "rhasspy/piper-voices")
        config = json.loads(Path(download(f"{_VOICE}.json")).read_text())
        codes = config["phoneme_id_map"]
        phonemes = f"^{Tokenizer().phonemize(_SPOKEN)}$"
        ids = [code for phoneme in phonemes for code in codes[phoneme] + codes["_"]]
        feeds = {"input": [ids], "input_lengths": [len(ids)], "scales": [0.0, 1.0, 0.0]}
        sound = onnxruntime.InferenceSession(download(_VOICE)).run(None, feeds)[0].ravel()
        np.save(path, np.pad(resample_poly(sound, 16_000, config["audio"]["sample_rate"]), 8000))
    return np.load(path).astype(np.float32)


def optimum_gpt2(folder: Path, use_io_binding: bool = False) -> Call:
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    path = _exported(folder, "distilbert/distilgpt2", "text-generation-with-past")
    model = ORTModelForCausalLM.from_pretrained(path, use_io_binding=use_io_binding)
    prompt = AutoTokenizer.from_pretrained(path)(_SPOKEN, return_tensors="pt")
    return lambda: model.generate(**prompt, min_new_tokens=32, max_new_tokens=32).tolist()


def optimum_t5(folder: Path) -> Call:
    from optimum.onnxruntime import ORTModelForSeq2SeqLM
    from transformers import AutoTokenizer

    path = _exported(folder, "google-t5/t5-small", "text2text-generation-with-past")
    model, tokenizer = (
        ORTModelForSeq2SeqLM.from_pretrained(path),
        AutoTokenizer.from_pretrained(path),
    )
    prompt = tokenizer(f"translate English to German: {_SPOKEN}", return_tensors="pt")
    return lambda: tokenizer.batch_decode(model.generate(**prompt, max_new_tokens=48))


def optimum_whisper(folder: Path) -> Call:
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoProcessor

    model = ORTModelForSpeechSeq2Seq.from_pretrained(path := _whisper(folder))
    processor = AutoProcessor.from_pretrained(path)
    features = processor(_speech(folder), sampling_rate=16_000, return_tensors="pt")
    return lambda: processor.batch_decode(model.generate(**features, language="en"))


def sentence_transformers(_folder: Path) -> Call:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(
        _minilm(), backend="onnx", model_kwargs={"file_name": "onnx/model.onnx"}
    )
    return lambda: model.encode(_SENTENCES)


def fastembed(_folder: Path) -> Call:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model(
        _MINILM, PoolingType.MEAN, normalization=True, sources=ModelSource(hf=_MINILM), dim=384
    )
    model = TextEmbedding(_MINILM, specific_model_path=_minilm())
    return lambda: np.array(list(model.embed(_SENTENCES)))


def kokoro_onnx(folder: Path) -> Call:
    """The model takes the phase of what is only rounding noise, so loudness is compared."""
    from huggingface_hub import hf_hub_download
    from kokoro_onnx import Kokoro

    download = partial(hf_hub_download, "onnx-community/Kokoro-82M-v1.0-ONNX")
    if not (voice := folder / "voices/af_heart.bin").exists():
        download("voices/af_heart.bin", local_dir=folder)
    np.savez(voices := folder / "voices.npz", heart=np.fromfile(voice, "<f4").reshape(-1, 1, 256))
    model = Kokoro(download("onnx/model.onnx"), str(voices))

    def loudness() -> np.ndarray:
        sound, rate = model.create(_SPOKEN.partition(".")[0], "heart", trim=False)
        frame = rate // 20
        return sound[: len(sound) // frame * frame].reshape(-1, frame).std(axis=1)

    return loudness


def onnx_asr(folder: Path) -> Call:
    from onnx_asr import load_model

    model, speech = load_model("whisper", _whisper(folder)), _speech(folder)
    return lambda: model.recognize(speech)


def rapidocr(_folder: Path) -> Call:
    from PIL import Image, ImageDraw
    from rapidocr import RapidOCR

    page = Image.new("RGB", (800, 600), "white")
    ImageDraw.Draw(page).text(
        (30, 30), "\n".join(_SENTENCES[:8]), "black", spacing=36, font_size=28
    )
    reader = RapidOCR()

    def read() -> list[Any]:
        result = reader(page)
        return [result.txts, result.boxes.tolist()]

    return read


def faster_whisper_vad(folder: Path) -> Call:
    from faster_whisper.vad import get_speech_timestamps

    speech = np.tile(np.pad(_speech(folder), 24_000), 6)
    return lambda: get_speech_timestamps(speech)


WORKLOADS: dict[str, Callable[[Path], Call]] = {
    "optimum, distilgpt2": optimum_gpt2,
    "optimum, distilgpt2 with I/O binding": partial(optimum_gpt2, use_io_binding=True),
    "optimum, T5": optimum_t5,
    "optimum, Whisper": optimum_whisper,
    "sentence-transformers": sentence_transformers,
    "fastembed": fastembed,
    "kokoro-onnx": kokoro_onnx,
    "onnx-asr": onnx_asr,
    "rapidocr": rapidocr,
    "faster-whisper's VAD": faster_whisper_vad,
}
