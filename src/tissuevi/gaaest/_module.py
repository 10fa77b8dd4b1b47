"""The network and its losses."""

from collections.abc import Callable
from typing import Any, TypedDict

import numpy as np
import torch
from scipy import sparse
from scvi.module.base import BaseModuleClass
from torch import Tensor, nn

from tissuevi._sparse import SparseMatrix
from tissuevi.cluster._kmeans import group_means, kmeans, principal_axes

from ._decoders import ComponentDecoder, CountDecoder, Counts, GeneDecoder
from ._layers import Encoder, Features, Stem
from ._losses import context_loss, global_loss, local_loss, soft_assignment, soft_centroids
from ._presets import Recipe
from ._views import SplitViews, Views, permuted_views


class Batch(TypedDict):
    """A tissue, or tiles of it with their halo.

    `graph` has self-loops; row `i` lists what spot `i` hears. The losses count the spots in `core`,
    or all if that is `None`, and `targets` are the features of those. `counts` are those of the
    `counted` among them, for a count decoder.
    """

    features: Features
    graph: SparseMatrix
    permutation: Tensor
    core: Tensor | None
    targets: Features
    counted: Tensor
    counts: Counts | None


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
    """A graph attention autoencoder with three levels of contrast, built from a `Recipe`.

    `n_counted` is the number of genes whose counts are decoded, if the recipe decodes any.
    """

    def __init__(self, n_input: int, n_counted: int | None, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe
        n_hidden, n_latent = recipe.n_hidden, recipe.n_latent
        widths = [*[n_hidden] * (recipe.n_layers - 1), n_latent]
        stem = Stem(n_input, n_hidden) if recipe.stem else nn.Identity()
        self.encoder = Encoder(stem, [n_input + recipe.stem * n_hidden, *widths], recipe.n_heads)
        self.decoder: Any = (
            GeneDecoder(n_latent, n_hidden, n_input)
            if recipe.n_components is None
            else ComponentDecoder(n_latent, n_input)
        )
        self.count_decoder = CountDecoder(n_latent, n_counted) if n_counted else None

        self.make_views: Callable[..., Views] = permuted_views
        if recipe.views == "split":
            self.make_views = SplitViews(recipe.input_noise, 1 / (1 + (recipe.smoothing or 0)))
        self.head: nn.Module = nn.Identity()
        if recipe.projection_head:
            layers = nn.Linear(n_latent, n_latent), nn.ELU(), nn.Linear(n_latent, n_latent)
            self.head = nn.Sequential(*layers)
        self.clusters = SoftClusters(recipe.n_context_clusters, recipe.context_sharpness)
        self.global_discriminator, self.context_discriminator = (
            nn.Parameter(nn.init.xavier_uniform_(torch.empty(n_latent, n_latent))) for _ in range(2)
        )

    @torch.no_grad()
    def start_from(self, components: Tensor, counts: Counts | None) -> None:
        """Begin as the best linear model of some spots, so that seeds differ little."""
        self.encoder.start_from(principal_axes(components, components.shape[1])[1])
        alone = SparseMatrix.from_scipy(sparse.eye_array(len(components), dtype=np.float32))
        latent = self.inference(components, alone.to(components.device))
        self.decoder.start_from(latent - latent.mean(dim=0), components)
        if self.count_decoder is not None and counts is not None:
            self.count_decoder.start_from(latent, counts)

    def inference(self, features: Features, graph: SparseMatrix) -> Tensor:
        """Z."""
        return self.encoder(self.encoder.project(features), graph, graph.values)

    def generative(self, latent: Tensor) -> Tensor:
        """The input features, as reconstructed from Z."""
        return self.decoder(latent)

    @torch.no_grad()
    def clustering_axes(self, points: Tensor) -> Tensor:
        """What `points` of the decoder's clustering space are multiplied by to be clustered.

        The decoders know which directions of Z matter for expression, and have an equal say. The
        strongest contrast would take most of the domains, so the spreads are evened out a little.
        """
        decoders = filter(None, [self.decoder, self.count_decoder])
        metrics = [decoder.metric().to(points.device).double() for decoder in decoders]
        covariance = points.T.double().cov()
        gram = torch.stack([each / (each * covariance).sum() for each in metrics]).sum(dim=0)
        values, vectors = torch.linalg.eigh(gram)
        root = (vectors * values.clamp(min=0).sqrt()).to(points)
        _, axes, spread = principal_axes(points @ root, len(root))
        return root @ axes / spread**self.recipe.latent_whitening

    def _reconstruction_error(self, latent: Tensor, batch: Batch) -> Tensor:
        error = self.decoder.error(latent, batch["targets"])
        if self.count_decoder is not None and (counts := batch["counts"]) is not None:
            counted = latent.index_select(0, batch["counted"])
            error = error + self.count_decoder.error(counted, counts)
        return error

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
            "reconstruction": self._reconstruction_error(decoded, batch),
            "local": local_loss(first, second, recipe.temperature),
            "global": global_loss(real, permuted, self.global_discriminator),
            "context": context_loss(real, permuted, context, self.context_discriminator),
        }
        weighted = [getattr(recipe, f"{name}_weight") * term for name, term in terms.items()]
        return {"train": torch.stack(weighted).sum(), **terms}

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """One training pass; see `loss`."""
        return self.loss(batch)
