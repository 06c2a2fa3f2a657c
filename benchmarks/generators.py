"""Each runtime's way to decode with a cache, behind one interface."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from sources import Feeds
from trial import session_of


class Job(NamedTuple):
    folder: Path
    threads: int
    batch: int
    length: int  # The most tokens that a sequence will hold.
    encoded: Feeds  # What an encoder hands over.


class Generator(Protocol):
    def restart(self) -> None:
        """Empty the cache."""

    def extend(self, ids: np.ndarray) -> np.ndarray:
        """Add tokens to each sequence, and give the logits after the last."""


class SessionLoop:
    """`session.run`, with each `present` output given back as `past_key_values`."""

    def __init__(self, package: str, job: Job) -> None:
        self.job, self.session = job, session_of(package, job.folder / "model.onnx", job.threads)
        self.inputs = {info.name: info.shape for info in self.session.get_inputs()}
        self.outputs = [info.name for info in self.session.get_outputs()]
        self.caches = {
            name: name.replace("past_key_values", "present")
            for name in self.inputs
            if name.startswith("past_key_values")
        }

    def restart(self) -> None:
        self.length, self.feeds = 0, dict(self.job.encoded)
        for name in self.caches:
            _, heads, _, size = self.inputs[name]
            if isinstance(size, str):  # onnxruntime-genai's builder leaves it open.
                settings = json.loads((self.job.folder / "genai_config.json").read_bytes())
                size = settings["model"]["decoder"]["head_size"]
            self.feeds[name] = np.zeros((self.job.batch, heads, 0, size), np.float32)

    def extend(self, ids: np.ndarray) -> np.ndarray:
        first, self.length = self.length, self.length + ids.shape[1]
        positions = np.arange(first, self.length)
        offered = {
            "input_ids": ids,
            "attention_mask": np.ones((len(ids), self.length), np.int64),
            "position_ids": positions[None].repeat(len(ids), axis=0),
            "cache_position": positions,
            "use_cache_branch": np.array([first > 0]),
        }
        self.feeds |= {name: value for name, value in offered.items() if name in self.inputs}
        results = dict(zip(self.outputs, self.session.run(None, self.feeds), strict=True))
        for past, present in self.caches.items():
            if first == 0 or ".encoder." not in past:  # Later steps leave those of the encoder out.
                self.feeds[past] = results[present]
        return results["logits"][:, -1].copy()


class Genai:
    def __init__(self, job: Job) -> None:
        import onnxruntime_genai as genai

        config = genai.Config(str(job.folder))
        options = {"session_options": {"intra_op_num_threads": job.threads}}
        config.overlay(json.dumps({"model": {"decoder": options}}))
        model = genai.Model(config)
        search = genai.GeneratorParams(model)
        search.set_search_options(batch_size=job.batch, max_length=job.length + 1)
        self.new_generator = partial(genai.Generator, model, search)

    def restart(self) -> None:
        self.generator, self.logits = self.new_generator(), None

    def extend(self, ids: np.ndarray) -> np.ndarray:
        if self.logits is None or len(ids) == 1:
            self.generator.append_tokens(np.int32(ids))
        else:  # A batch can only go on with tokens of the generator's choice, so steer that.
            steered = np.zeros_like(self.logits)
            np.put_along_axis(steered, ids[..., None], 1, axis=-1)
            self.generator.set_logits(steered)
            self.generator.generate_next_token()
        self.logits = self.generator.get_logits()
        return self.logits[:, -1]


class LlamaCpp:
    """Through its C interface, as the class `Llama` takes no batch."""

    def __init__(self, job: Job) -> None:
        import llama_cpp as api

        self.api = api
        self.silence = api.llama_log_callback(lambda *_: None)
        api.llama_log_set(self.silence, None)
        api.llama_backend_init()
        path = bytes(job.folder / "model.gguf")
        model = api.llama_model_load_from_file(path, api.llama_model_default_params())
        settings = api.llama_context_default_params()
        settings.n_ctx = settings.n_batch = job.batch * job.length
        settings.n_threads = settings.n_threads_batch = job.threads
        settings.n_seq_max = job.batch
        self.context = api.llama_init_from_model(model, settings)
        self.batch = api.llama_batch_init(settings.n_batch, 0, 1)
        self.words = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def restart(self) -> None:
        self.api.llama_memory_clear(self.api.llama_get_memory(self.context), False)
        self.length = 0

    def extend(self, ids: np.ndarray) -> np.ndarray:
        batch, count = self.batch, ids.shape[1]
        batch.n_tokens = ids.size
        for at, token in enumerate(ids.ravel().tolist()):
            sequence, offset = divmod(at, count)
            batch.token[at], batch.pos[at] = token, self.length + offset
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
            batch.logits[at] = offset == count - 1
        if status := self.api.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        self.length += count
        logits = self.api.llama_get_logits(self.context)
        return np.ctypeslib.as_array(logits, (len(ids), self.words)).copy()


class Runtime(NamedTuple):
    generator: Callable[[Job], Generator]
    package: str
    file: str  # It runs the models whose folders hold this.


RUNTIMES = {
    "onnxruntime": Runtime(partial(SessionLoop, "onnxruntime"), "onnxruntime", "model.onnx"),
    "graphrun": Runtime(partial(SessionLoop, "graphrun"), "graphrun", "model.onnx"),
    "onnxruntime-genai": Runtime(Genai, "onnxruntime-genai", "genai_config.json"),
    "llama.cpp": Runtime(LlamaCpp, "llama-cpp-python", "model.gguf"),
}
