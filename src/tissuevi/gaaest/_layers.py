"""The encoder."""

import warnings
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tissuevi.linalg import SparseMatrix

from .preprocessing import Features

# PyG uses parts of torch and Python that are on their way out, which users can do nothing about.
with warnings.catch_warnings(action="ignore", category=FutureWarning):
    from torch_geometric.nn import MessagePassing


def _weight(n_in: int, n_out: int, gain: float = 1.0) -> nn.Parameter:
    # Stored inputs × outputs, the layout in which sparse products read it without a copy.
    return nn.Parameter(nn.init.xavier_uniform_(torch.empty(n_in, n_out), gain))


def _activation(width: int) -> nn.Module:
    return nn.Sequential(nn.BatchNorm1d(width), nn.ELU(inplace=True))


class GraphAttention(MessagePassing):
    """`GATConv` on a CSR graph, split so that several views can share the projection.

    An edge of weight w counts as w parallel edges. Heads are concatenated, or averaged and given
    a bias in the last layer; a bias before batch normalisation would do nothing.
    """

    def __init__(self, n_in: int, n_out: int, n_heads: int, *, is_last: bool) -> None:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            super().__init__(aggr="sum")
        width = n_out if is_last else n_out // n_heads
        self.weight = _weight(n_in, n_heads * width)
        self.scorers = nn.ParameterList(_weight(width, 2, gain=0.1) for _ in range(n_heads))
        self.bias = nn.Parameter(torch.zeros(n_out)) if is_last else None

    def _heads(self, projected: Tensor) -> Sequence[Tensor]:
        return projected.chunk(len(self.scorers), dim=1) if len(self.scorers) > 1 else [projected]

    def message(self, x_j: Tensor, shares: Tensor) -> Tensor:
        """What an edge carries, if `fuse` is off."""
        return shares[:, None] * x_j

    def message_and_aggregate(self, _: Tensor, x: Tensor, shares: Tensor, graph: Any) -> Tensor:
        """The fused path: one sparse product, and no message per edge."""
        return graph.times(x, shares)

    def attention(self, projected: Tensor, graph: SparseMatrix, edges: Tensor) -> list[Tensor]:
        """For each head, the share of each edge in what its receiving spot hears."""
        shares = []
        for head, scorer in zip(self._heads(projected), self.scorers, strict=True):
            sending, receiving = (head @ scorer).unbind(dim=1)
            scores = sending.index_select(0, graph.columns) + receiving.index_select(0, graph.rows)
            scores = F.leaky_relu(scores, 0.2)
            peaks = torch.segment_reduce(
                scores.detach(), "max", offsets=graph.pointers, unsafe=True
            )
            odds = edges * (scores - peaks.index_select(0, graph.rows)).exp()
            totals = odds.new_full((len(head),), 1e-16).scatter_add(0, graph.rows, odds)
            shares.append(odds / totals.index_select(0, graph.rows))
        return shares

    def forward(self, projected: Tensor, graph: SparseMatrix, edges: Tensor) -> Tensor:
        """Mix `projected = inputs @ weight` over `graph`, with the edge weights `edges`."""
        pairs = zip(self._heads(projected), self.attention(projected, graph, edges), strict=True)
        heads = [self.propagate(graph.tensor, x=x, shares=each, graph=graph) for x, each in pairs]
        if self.bias is None:
            return torch.cat(heads, dim=1) if len(heads) > 1 else heads[0]
        return sum(heads[1:], heads[0]) / len(heads) + self.bias


class Encoder(nn.Module):
    """Eq. 3: graph attention layers, with batch normalisation and ELU between them."""

    layers: Any  # a ModuleList of GraphAttention, which torch's annotations cannot express

    def __init__(self, stem: nn.Module, widths: Sequence[int], n_heads: int) -> None:
        super().__init__()
        self.stem = stem
        self.layers = nn.ModuleList(
            GraphAttention(n_in, n_out, n_heads, is_last=number == len(widths) - 1)
            for number, (n_in, n_out) in enumerate(pairwise(widths), start=1)
        )
        self.activations = nn.ModuleList(_activation(width) for width in widths[1:-1])

    @torch.no_grad()
    def start_from(self, axes: Tensor) -> None:
        """Let each head of the first layer begin as the projection of the inputs on `axes`."""
        layer = self.layers[0]
        layer.weight *= 0.1
        for head in layer.weight.chunk(len(layer.scorers), dim=1):
            head[: len(axes), : axes.shape[1]] = axes[:, : head.shape[1]]

    def project(self, features: Features) -> Tensor:
        """All that happens to a spot before it meets its neighbours; permuting commutes with it."""
        return self.stem(features) @ self.layers[0].weight

    def _reach(self, layer: int, projected: Tensor, graph: SparseMatrix, edges: Tensor) -> Tensor:
        for number in range(layer):
            hidden = self.activations[number](self.layers[number](projected, graph, edges))
            projected, edges = hidden @ self.layers[number + 1].weight, graph.values
        return projected

    def forward(self, projected: Tensor, graph: SparseMatrix, edges: Tensor) -> Tensor:
        """Z, where the first layer uses the edge weights `edges` and the others the graph's."""
        depth = len(self.activations)
        projected = self._reach(depth, projected, graph, edges)
        return self.layers[-1](projected, graph, graph.values if depth else edges)

    def attention(self, projected: Tensor, graph: SparseMatrix, layer: int) -> Tensor:
        """The attention on each edge in one layer, averaged over its heads."""
        projected = self._reach(layer, projected, graph, graph.values)
        return torch.stack(self.layers[layer].attention(projected, graph, graph.values)).mean(dim=0)


def dense_layer(n_in: int, n_out: int) -> nn.Sequential:
    """A linear map with batch normalisation and ELU."""
    return nn.Sequential(nn.Linear(n_in, n_out, bias=False), _activation(n_out))


class Stem(nn.Sequential):
    """Each spot's inputs, followed by a dense layer on them.

    The inputs carry whatever training did not meet. The layer lets a neighbourhood be described by
    its kinds of cells, which no mean of the inputs does.
    """

    def __init__(self, n_in: int, n_hidden: int) -> None:
        super().__init__(*dense_layer(n_in, n_hidden))

    def forward(self, inputs: Tensor) -> Tensor:
        """Spots × (inputs + hidden units)."""
        return torch.cat([inputs, super().forward(inputs)], dim=1)
