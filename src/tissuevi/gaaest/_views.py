"""The augmentations: what the encoder is shown in one training step."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tissuevi._sparse import SparseMatrix

from ._layers import Encoder


class Views(NamedTuple):
    """The embeddings that the losses compare, each spots × n_latent."""

    real: Tensor
    partner: Tensor  # the positive of `real` in the local loss
    permuted: Tensor  # the negative of `real` in the global and context losses
    decoded: Tensor  # what the decoder reconstructs the spots from


def permuted_views(
    encoder: Encoder, features: Tensor, graph: SparseMatrix, permutation: Tensor
) -> Views:
    """The paper's two graphs: the tissue, and the tissue with its spots' expression permuted."""
    projected = encoder.project(features)
    real = encoder(projected, graph, graph.values)
    permuted = encoder(projected.index_select(0, permutation), graph, graph.values)
    return Views(real, permuted, permuted, real)


@dataclass
class SplitViews:
    """Two views of each place, made from disjoint random halves of the spots.

    They share no measurement noise and no single cell, so what they agree on is the region.
    A spot is reconstructed from the half that hides it or, with `sees_itself`, from its own.
    """

    noise: float
    sees_itself: bool

    def __call__(
        self, encoder: Encoder, features: Tensor, graph: SparseMatrix, permutation: Tensor
    ) -> Views:
        # Without noise the network learns to recognise places by the quirks of their spots.
        projected = encoder.project(features + self.noise * torch.randn_like(features))
        in_first = torch.rand(len(features), device=features.device) < 0.5
        first_edges = graph.values * in_first.index_select(0, graph.columns)
        first = encoder(projected, graph, first_edges)
        second = encoder(projected, graph, graph.values - first_edges)
        permuted = encoder(projected.index_select(0, permutation), graph, first_edges)
        from_first = (in_first == self.sees_itself).to(first)[:, None]
        return Views(first, second, permuted, second.lerp(first, from_first))
