"""Networks over vectors of features: a recommender, a graph network and a control policy."""

import numpy as np
import torch
from sources import Workload, normal, token_ids
from torch import Tensor, nn
from torch.nn import functional

from wide.layers import perceptron
from wide.untrained import untrained


class Recommender(nn.Module):
    """DLRM: the dot products among eight bags of embeddings and one vector of dense features."""

    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(10000, 64, mode="sum") for _ in range(8))
        self.encode = nn.Sequential(perceptron(13, 512, 256, 64), nn.ReLU())
        self.click = nn.Sequential(perceptron(64 + 9 * 8 // 2, 512, 256, 1), nn.Sigmoid())
        self.register_buffer("triangle", torch.tril_indices(9, 9, offset=-1))

    def forward(self, dense: Tensor, ids: Tensor, offsets: Tensor) -> Tensor:
        own = self.encode(dense)
        bags = (self.tables[n](ids[n], offsets[n]) / 8 for n in range(8))
        stacked = torch.stack([own, *bags], 1)
        dots = (stacked @ stacked.mT)[:, self.triangle[0], self.triangle[1]]
        return self.click(torch.cat([own, dots], 1))


class NodeClassifier(nn.Module):
    """Message passing and then graph attention with four heads, both by gathers and scatters."""

    def __init__(self) -> None:
        super().__init__()
        self.encode, self.norm = nn.Linear(64, 128), nn.LayerNorm(128)
        self.message = perceptron(2 * 128, 128, 128, between=nn.SiLU)
        self.keys, self.values = nn.Linear(128, 2 * 4), nn.Linear(128, 4 * 32)
        self.head = nn.Sequential(nn.ELU(), nn.Linear(128, 7), nn.LogSoftmax(1))

    def forward(self, nodes: Tensor, edges: Tensor) -> Tensor:
        tail, head = edges.unbind()

        def at_heads(of_edges: Tensor, greatest: bool = False) -> Tensor:
            """For each node, the sum or the maximum over the edges that end in it."""
            blank = of_edges.new_zeros(nodes.size(0), of_edges.size(1))
            scattered = 0, head.unsqueeze(1).expand_as(of_edges), of_edges
            if greatest:
                return blank.scatter_reduce(*scattered, "amax")
            return blank.scatter_add(*scattered)

        state = self.encode(nodes)
        state = self.norm(state + at_heads(self.message(torch.cat([state[tail], state[head]], 1))))
        as_tail, as_head = self.keys(state).chunk(2, 1)
        logits = functional.leaky_relu(as_tail[tail] + as_head[head], 0.2)
        powers = torch.exp(logits - at_heads(logits, greatest=True)[head])
        shares = (powers / at_heads(powers)[head]).unsqueeze(2)
        weighted = self.values(state)[tail].unflatten(1, (4, 32)) * shares
        return self.head(at_heads(weighted.flatten(1)))


class ActorCritic(nn.Module):
    """A PPO agent: six actions and a value, from a normalized observation."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("centre", torch.randn(17))
        self.register_buffer("scale", 1 + torch.rand(17))
        self.act, self.judge = (perceptron(17, 64, 64, count, between=nn.Tanh) for count in (6, 1))

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        seen = torch.clamp((observation - self.centre) / self.scale, -10, 10)
        return torch.clamp(self.act(seen), -1, 1), self.judge(seen)


def dlrm() -> Workload:
    """Each table's 1,152 ids are cut at random into 128 bags, none empty."""
    rng = np.random.default_rng(0)
    cuts = [[0, *sorted(1 + rng.choice(1151, 127, replace=False))] for _ in range(8)]
    ids = token_ids(1152, range(10000), 8)
    feeds = {"dense": normal(128, 13), "ids": ids, "offsets": np.int64(cuts)}
    return untrained(Recommender(), feeds, {"dense": "batch", "ids": "_ ids", "offsets": "_ batch"})


def graph_network() -> Workload:
    feeds = {"nodes": normal(2700, 64), "edges": token_ids(10000, range(2700), 2)}
    return untrained(NodeClassifier(), feeds, {"nodes": "nodes", "edges": "_ edges"})


def policy() -> Workload:
    return untrained(ActorCritic(), {"observation": normal(1, 17)}, "batch")
