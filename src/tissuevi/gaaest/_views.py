"""The augmentations: what the encoder is shown in one training step."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tissuevi.linalg import SparseMatrix

from ._layers import Encoder
from .preprocessing import Features


class Views(NamedTuple):
    """The embeddings that the losses compare, each spots × n_latent."""

    real: Tensor
    partner: Tensor  # the positive of `real` in the local loss
    permuted: Tensor  # the negative of `real` in the global and context losses
    decoded: Tensor  # what the decoder reconstructs the spots from


def permuted_views(
    encoder: Encoder, features: Features, graph: SparseMatrix, permutation: Tensor
) -> Views:
    """The paper's two graphs: the tissue, and the tissue with its spots' expression permuted."""
    projected = encoder.project(features)
    real = encoder(projected, graph, graph.values)
    permuted = encoder(projected.index_select(0, permutation), graph, graph.values)
    return Views(real, permuted, permuted, real)


@dataclass
class SplitViews:
    """Two noisy views of each place, made from random halves of the spots.

    With no `overlap` they share no cell and no measurement noise, so what they agree on is the
    region, and a spot is reconstructed from its neighbours. The share `overlap` of the spots is in
    both halves: where structures are one spot wide, a spot is the best witness of its own domain.
    """

    noise: float
    overlap: float

    def __call__(
        self, encoder: Encoder, features: Features, graph: SparseMatrix, permutation: Tensor
    ) -> Views:
        # Without noise the network learns to recognise places by the quirks of their spots.
        assert isinstance(features, Tensor)
        projected = [
            encoder.project(features + self.noise * torch.randn_like(features)) for _ in range(2)
        ]
        draws = torch.rand(len(features), device=features.device)
        halves = draws < (1 + self.overlap) / 2, draws >= (1 - self.overlap) / 2
        edges = [graph.values * half.index_select(0, graph.columns) for half in halves]
        first, second = map(encoder, projected, (graph, graph), edges, strict=True)
        permuted = encoder(projected[0].index_select(0, permutation), graph, edges[0])
        return Views(first, second, permuted, first.lerp(second, (draws < 0.5).to(first)[:, None]))
