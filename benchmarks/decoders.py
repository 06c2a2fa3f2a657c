"""Decoders with a key-value cache, as onnxruntime-genai's builder and optimum export them.

Their inputs.npz holds the tokens to feed, and what an encoder would hand over. The two exporters
need different releases of transformers, so each gets a venv in the zoo's folder .tools.
"""

import subprocess
import tempfile
import venv
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from sources import Feeds, normal, save_inputs, token_ids

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REQUIREMENTS = {
    "genai": "onnxruntime-genai==0.18.0 onnx onnx-ir onnxruntime torch==2.13.0 transformers",
    "optimum": "optimum-onnx[onnxruntime]==0.1.0 torch==2.13.0",
}


def run_exporter(name: str, zoo: Path, module: str, *arguments: str | Path) -> None:
    environment = zoo / ".tools" / name
    python, marker = environment / "bin" / "python", environment / "ready"
    if not marker.exists():
        venv.create(environment, with_pip=True)
        install = [python, "-m", "pip", "install", "--quiet", *REQUIREMENTS[name].split()]
        subprocess.run(install, check=True)
        marker.touch()
    subprocess.run([python, "-m", module, *arguments], check=True)


@dataclass(frozen=True)
class GenaiExport:
    """SmolLM2, with GroupQueryAttention. Narrow weights are in MatMulNBits."""

    precision: str
    options: str = ""

    def save(self, folder: Path) -> None:
        with tempfile.TemporaryDirectory() as downloads:
            run_exporter(
                *("genai", folder.parent, "onnxruntime_genai.models.builder"),
                *("--model_name", SMOL, "--precision", self.precision),
                *("--execution_provider", "cpu", "--output", folder, "--cache_dir", downloads),
                *("--extra_options", "hf_token=false", *self.options.split()),
            )
        save_inputs(folder, {"input_ids": token_ids(1024)})


@dataclass(frozen=True)
class OptimumExport:
    """In standard ops. With an encoder, an If picks between the first step and the later ones."""

    repository: str
    task: str
    positions: int = 1024
    for_encoder: Callable[[], Feeds] | None = None

    def save(self, folder: Path) -> None:
        run_exporter(
            *("optimum", folder.parent, "optimum.commands.optimum_cli", "export", "onnx"),
            *("--model", self.repository, "--task", f"{self.task}-with-past", folder),
        )
        feeds = {"input_ids": token_ids(self.positions)}
        if self.for_encoder:
            (folder / "decoder_model_merged.onnx").replace(folder / "model.onnx")
            feeds |= encoded(folder / "encoder_model.onnx", self.for_encoder())
        save_inputs(folder, feeds)


def encoded(encoder: Path, feeds: Feeds) -> Feeds:
    from onnxruntime import InferenceSession

    results = {"encoder_hidden_states": InferenceSession(encoder).run(None, feeds)[0]}
    if "attention_mask" in feeds:
        results["encoder_attention_mask"] = feeds["attention_mask"]
    return results


def spectrogram() -> Feeds:
    return {"input_features": normal(1, 80, 3000) / 3}


def source_text() -> Feeds:
    return {"input_ids": token_ids(128), "attention_mask": np.ones((1, 128), np.int64)}


DECODERS: dict[str, Callable[[], GenaiExport | OptimumExport]] = {
    "smol_fused": partial(GenaiExport, "fp32"),
    "smol_int8": partial(GenaiExport, "int8"),
    "smol_int4": partial(GenaiExport, "int4"),
    # With zero points, the builder's shared embedding is not a valid graph.
    "smol_b128_int4": partial(
        GenaiExport, "int4", "block_size=128 is_symmetric=false shared_embeddings=false"
    ),
    "smol_plain": partial(OptimumExport, SMOL, "text-generation"),
    "gpt2_decoder": partial(OptimumExport, "distilbert/distilgpt2", "text-generation"),
    "t5_decoder": partial(
        OptimumExport, "google-t5/t5-small", "text2text-generation", for_encoder=source_text
    ),
    "whisper_decoder": partial(
        OptimumExport, "openai/whisper-tiny", "automatic-speech-recognition", 448, spectrogram
    ),
}
