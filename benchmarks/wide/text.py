"""Models that read tokens."""

import numpy as np
import torch
import transformers as hf
from sources import Feeds, Workload, token_ids
from torch import Tensor, nn
from torch.nn.utils import rnn

from wide.layers import transformer_sizes
from wide.untrained import configured, untrained

VOCABULARY = 4000


class Expert(nn.Module):
    """A SwiGLU layer, with its gate and its values from one product."""

    def __init__(self) -> None:
        super().__init__()
        self.both, self.back = nn.Linear(512, 2 * 768, bias=False), nn.Linear(768, 512, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, values = self.both(x).chunk(2, 1)
        return self.back(nn.functional.silu(gate) * values)


class SparseLayer(nn.Module):
    """Sends each token to the best two of eight experts, so that sizes depend on the data."""

    def __init__(self) -> None:
        super().__init__()
        self.affinity = nn.Sequential(nn.Linear(512, 8, bias=False), nn.Softmax(1))
        self.experts = nn.ModuleList(Expert() for _ in range(8))

    def forward(self, states: Tensor) -> Tensor:
        tokens = states.flatten(0, 1)
        best = self.affinity(tokens).topk(2)
        shares, mixed = best.values / best.values.sum(1, keepdim=True), torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            token, place = torch.where(best.indices == number)
            mixed = mixed.index_add(0, token, expert(tokens[token]) * shares[token, place, None])
        return mixed.view_as(states)


class BiLstm(nn.Module):
    """Tags each word of a padded batch, from the word and from a convolution over its letters."""

    def __init__(self) -> None:
        super().__init__()
        self.of_word, self.of_letter = nn.Embedding(10000, 100), nn.Embedding(100, 30)
        self.trigrams = nn.Conv1d(30, 50, 3, padding=1)
        self.lstm = nn.LSTM(100 + 50, 256, num_layers=2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(2 * 256, 17)

    def forward(self, words: Tensor, letters: Tensor, lengths: Tensor) -> Tensor:
        trigrams = self.trigrams(self.of_letter(letters.flatten(0, 1)).transpose(1, 2))
        vectors = torch.cat([self.of_word(words), trigrams.amax(2).view(*words.shape, 50)], 2)
        states, _ = self.lstm(rnn.pack_padded_sequence(vectors, lengths, batch_first=True))
        return self.head(rnn.pad_packed_sequence(states, batch_first=True)[0])


def padded(*lengths: int) -> Feeds:
    ids = token_ids(max(lengths), range(10, VOCABULARY), len(lengths))
    return {"input_ids": ids, "attention_mask": np.int64(np.c_[[*lengths]] > range(max(lengths)))}


def causal(kind: type[nn.Module], **sizes: int) -> nn.Module:
    return configured(kind, tie_word_embeddings=True, vocab_size=VOCABULARY, **sizes)


def on_a_prompt(module: nn.Module) -> Workload:
    """Only the last token's logits are computed, and no cache is kept."""
    return untrained(module, padded(128), "_ length", logits_to_keep=1, use_cache=False)


def modernbert() -> Workload:
    sizes = transformer_sizes(layers=3, width=768, heads=12, mlp=1152)
    config = hf.ModernBertConfig(
        vocab_size=VOCABULARY,
        **{f"{role}_token_id": 0 for role in ("pad", "bos", "eos", "cls", "sep")},
        **sizes,
    )
    return untrained(hf.ModernBertModel(config), padded(256, 247), "batch length")


def qwen3() -> Workload:
    sizes = transformer_sizes(layers=1, width=1024, heads=16, mlp=3072)
    return on_a_prompt(causal(hf.Qwen3ForCausalLM, num_key_value_heads=8, **sizes))


def mixture_of_experts() -> Workload:
    sizes = transformer_sizes(layers=2, width=512, heads=8, mlp=768)
    module = causal(hf.MixtralForCausalLM, num_key_value_heads=2, **sizes)
    for block in module.model.layers:
        block.mlp = SparseLayer()
    return on_a_prompt(module)


def bilstm_tagger() -> Workload:
    words, letters = token_ids(40, range(10000), 4), token_ids(40 * 12, range(100), 4)
    lengths = np.int64([40, 31, 22, 9])
    feeds = {"words": words, "letters": letters.reshape(4, 40, 12), "lengths": lengths}
    free = {"words": "batch length", "letters": "batch length", "lengths": "batch"}
    return untrained(BiLstm(), feeds, free, dynamo=False)
