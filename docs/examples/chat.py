"""Chat with SmolLM2, until an empty line.

    pip install "tokenizers>=1"
    python benchmarks/zoo.py decoders smol_int8
    python docs/examples/chat.py decoders/smol_int8

The folder holds tokenizer.json, and model.onnx as onnxruntime-genai or optimum exports it.
"""

import sys
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

import graphrun

HEAD_SIZE, END_OF_TURN, LONGEST_REPLY = 64, 2, 300
SYSTEM = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>"
TURN = "\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


class Conversation:
    def __init__(self, model: graphrun.Model) -> None:
        self.model, self.length = model, 0
        self.cache = {
            name: np.zeros((1, declared.shape[1], 0, HEAD_SIZE), declared.dtype)
            for name, declared in model.inputs.items()
            if name.startswith("past_key_values")
        }

    def read(self, tokens: list[int]) -> int:
        """Add tokens to the cache, and give the likeliest one to follow."""
        first, self.length = self.length, self.length + len(tokens)
        feeds = {"input_ids": [tokens], "attention_mask": np.ones((1, self.length), np.int64)}
        if "position_ids" in self.model.inputs:
            feeds["position_ids"] = np.arange(first, self.length)[None]
        results = self.model.run(feeds | self.cache)
        for name in self.cache:
            self.cache[name] = results[name.replace("past_key_values", "present")]
        return int(results["logits"][0, -1].argmax())

    def reply(self, tokens: list[int]) -> Iterator[int]:
        token = self.read(tokens)
        for _ in range(LONGEST_REPLY):
            if token == END_OF_TURN:
                break
            yield token
            token = self.read([token])
        self.read([END_OF_TURN])


def main(folder: str) -> None:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json").compile()
    conversation = Conversation(graphrun.load(f"{folder}/model.onnx"))
    conversation.read(tokenizer.encode(SYSTEM).ids)
    while question := input("> "):
        text = tokenizer.decode_stream(skip_special_tokens=True)  # A letter can span tokens.
        for token in conversation.reply(tokenizer.encode(TURN.format(question)).ids):
            print(text.step(token) or "", end="", flush=True)
        print()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with suppress(EOFError, KeyboardInterrupt):
        main(sys.argv[1])
