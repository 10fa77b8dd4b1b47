"""The network and its losses."""

from collections.abc import Callable
from typing import Any, TypedDict

import torch
from scvi.module.base import BaseModuleClass
from torch import Tensor, nn

from tissuevi._sparse import SparseMatrix
from tissuevi.cluster._kmeans import group_means, kmeans

from ._layers import ComponentDecoder, Encoder, Features, GeneDecoder, dense_layer
from ._losses import context_loss, global_loss, local_loss, soft_assignment, soft_centroids
from ._presets import Recipe
from ._views import SplitViews, Views, permuted_views


class Batch(TypedDict):
    """A tissue, or tiles of it with their halo.

    `graph` has self-loops; row `i` lists what spot `i` hears. The losses count the spots in `core`,
    or all if that is `None`, and `targets` are the features of those.
    """

    features: Features
    graph: SparseMatrix
    permutation: Tensor
    core: Tensor | None
    targets: Features


class SoftClusters(nn.Module):
    """Eq. 13: centroids that start from k-means and move one soft step per call."""

    def __init__(self, n_clusters: int, sharpness: float) -> None:
        super().__init__()
        self.n_clusters, self.sharpness = n_clusters, sharpness
        self.centroids: Tensor | None = None

    def forward(self, latent: Tensor) -> Tensor:
        """Each spot's mixture of the centroids."""
        if self.centroids is None:
            labels = kmeans(latent.detach(), self.n_clusters, 10, torch.default_generator)
            self.centroids, _ = group_means(latent.detach(), labels)
        assignment = soft_assignment(latent.detach(), self.centroids, self.sharpness)
        centroids = soft_centroids(latent, assignment)
        self.centroids = centroids.detach()
        return soft_assignment(latent, centroids, self.sharpness) @ centroids


class GAAESTModule(BaseModuleClass):
    """A graph attention autoencoder with three levels of contrast, built from a `Recipe`."""

    def __init__(self, n_input: int, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe
        n_hidden, n_latent = recipe.n_hidden, recipe.n_latent
        widths = [*[n_hidden] * (recipe.n_layers - 1), n_latent]
        # A layer before any mixing lets a neighbourhood be described by its kinds of cells.
        stem = dense_layer(n_input, n_hidden) if recipe.stem else nn.Identity()
        self.encoder = Encoder(
            stem, [n_hidden if recipe.stem else n_input, *widths], recipe.n_heads
        )
        self.decoder: Any = (
            GeneDecoder(n_latent, n_hidden, n_input)
            if recipe.n_components is None
            else ComponentDecoder(n_latent, n_input)
        )
        if recipe.n_components is not None and not recipe.stem:
            # A linear path starts best from the leading components themselves.
            for name in ("encoder.layers.0.weight", "decoder.weight"):
                nn.init.eye_(self.get_parameter(name))

        self.make_views: Callable[..., Views] = permuted_views
        if recipe.views == "split":
            self.make_views = SplitViews(recipe.input_noise, sees_itself=recipe.self_weight > 1)
        self.head: nn.Module = nn.Identity()
        if recipe.projection_head:
            layers = nn.Linear(n_latent, n_latent), nn.ELU(), nn.Linear(n_latent, n_latent)
            self.head = nn.Sequential(*layers)
        self.clusters = SoftClusters(recipe.n_context_clusters, recipe.context_sharpness)
        self.global_discriminator, self.context_discriminator = (
            nn.Parameter(nn.init.xavier_uniform_(torch.empty(n_latent, n_latent))) for _ in range(2)
        )

    def inference(self, features: Features, graph: SparseMatrix) -> Tensor:
        """Z."""
        return self.encoder(self.encoder.project(features), graph, graph.values)

    def generative(self, latent: Tensor) -> Tensor:
        """The input features, as reconstructed from Z."""
        return self.decoder(latent)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """The four loss terms, and their weighted sum (Eq. 16–17) as `train`."""
        recipe, core = self.recipe, batch["core"]
        views = self.make_views(
            self.encoder, batch["features"], batch["graph"], batch["permutation"]
        )
        real, partner, permuted, decoded = (
            views if core is None else (view.index_select(0, core) for view in views)
        )
        spots = torch.randperm(len(real), device=real.device)[: recipe.max_contrast_spots]
        first, second = (self.head(view.index_select(0, spots)) for view in (real, partner))
        context = self.clusters(real)
        terms = {
            "reconstruction": self.decoder.error(decoded, batch["targets"]),
            "local": local_loss(first, second, recipe.temperature),
            "global": global_loss(real, permuted, self.global_discriminator),
            "context": context_loss(real, permuted, context, self.context_discriminator),
        }
        weighted = [getattr(recipe, f"{name}_weight") * term for name, term in terms.items()]
        return {"train": torch.stack(weighted).sum(), **terms}

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """One training pass; see `loss`."""
        return self.loss(batch)
