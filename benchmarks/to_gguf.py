"""Write SmolLM2 for llama.cpp, as model.gguf beside the ONNX exports that it is compared with.

    python benchmarks/to_gguf.py decoders

Every matrix has the type in TYPES. That includes the embedding, which is the output layer too. The
normalizations' vectors are in float32. There is no vocabulary, as the benchmark feeds token ids.
"""

import argparse
import json
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  It teaches NumPy bfloat16.
import numpy as np
import safetensors.numpy
from decoders import SMOL
from huggingface_hub import hf_hub_download

TYPES = {"smol_fused": "F32", "smol_int8": "Q8_0", "smol_int4": "Q4_0"}


def interleaved(matrix: np.ndarray, head_size: int) -> np.ndarray:
    """transformers rotates the two halves of a head together, and llama.cpp its neighbours."""
    halves = matrix.reshape(-1, 2, head_size // 2, matrix.shape[1])
    return halves.swapaxes(1, 2).reshape(matrix.shape)


def write(path: Path, matrix_type: gguf.GGMLQuantizationType) -> None:
    config = json.loads(Path(hf_hub_download(SMOL, "config.json")).read_bytes())
    head_size = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    weights = safetensors.numpy.load_file(hf_hub_download(SMOL, "model.safetensors"))
    for name, stored in weights.items():
        weight = stored.astype(np.float32)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = interleaved(weight, head_size)
        kind = matrix_type if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        renamed = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(renamed, gguf.quantize(weight, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="made by zoo.py --decoders")
    folder = parser.parse_args().folder
    present = [name for name in TYPES if (folder / name).is_dir()]
    if not present:
        parser.error(f"{folder} holds none of {', '.join(TYPES)}")
    for name in present:
        write(path := folder / name / "model.gguf", gguf.GGMLQuantizationType[TYPES[name]])
        print(f"Wrote {path}", flush=True)


if __name__ == "__main__":
    main()
