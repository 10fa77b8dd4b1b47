"""The network and its losses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

import numpy as np
import torch
from scipy import sparse
from scvi.module.base import BaseModuleClass, LossOutput
from torch import Tensor, nn

from tissuevi.linalg import SparseMatrix, group_means, kmeans, matrix_root, principal_axes

from ._decoders import ComponentDecoder, CountDecoder, Counts, GeneDecoder
from ._layers import Encoder, Stem
from ._losses import context_loss, global_loss, local_loss, soft_assignment, soft_centroids
from ._views import SplitViews, Views, permuted_views
from .preprocessing import Features


@dataclass(frozen=True)
class NetworkSettings:
    """The defaults are those of the default preset. See `GAAEST` for the public ones."""

    stem: bool = True  # a dense layer on each spot before any attention
    n_hidden: int = 64
    n_latent: int = 32
    n_layers: int = 1
    n_heads: int = 1
    decodes_counts: bool = True  # beside the inputs, if the data is one modality of counts
    views: Literal["split", "permuted"] = "split"
    input_noise: float = 0.5
    projection_head: bool = False
    temperature: float = 0.3
    max_contrast_spots: int = 512
    n_context_clusters: int = 12
    context_sharpness: float = 20
    reconstruction_weight: float = 1
    local_weight: float = 0.6
    global_weight: float = 0.02
    context_weight: float = 0.02
    latent_whitening: float = 0.3


class Batch(TypedDict):
    """A tissue, or tiles of it with their halo.

    `graph` has self-loops; row `i` lists what spot `i` hears. The losses count the spots in `core`,
    or all if that is `None`, and `targets` are the features of those. `counts` are those of the
    `counted` among them, for a count decoder.
    """

    X: Features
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
        if self.training:
            self.centroids = centroids.detach()
        return soft_assignment(latent, centroids, self.sharpness) @ centroids


class GAAESTModule(BaseModuleClass):
    """A graph attention autoencoder with three levels of contrast.

    The `n_input` inputs are components or, if `takes_genes`, sparse genes. `n_counted` genes have
    counts to decode. The less `smoothing`, the more the two views of a place overlap.
    """

    def __init__(
        self,
        n_input: int,
        n_counted: int | None,
        settings: NetworkSettings,
        *,
        takes_genes: bool,
        smoothing: float,
    ) -> None:
        super().__init__()
        self.settings = settings
        n_hidden, n_latent = settings.n_hidden, settings.n_latent
        widths = [*[n_hidden] * (settings.n_layers - 1), n_latent]
        stem = Stem(n_input, n_hidden) if settings.stem else nn.Identity()
        self.encoder = Encoder(
            stem, [n_input + settings.stem * n_hidden, *widths], settings.n_heads
        )
        self.decoder: Any = (
            GeneDecoder(n_latent, n_hidden, n_input)
            if takes_genes
            else ComponentDecoder(n_latent, n_input)
        )
        self.count_decoder = None
        if n_counted and settings.decodes_counts:
            self.count_decoder = CountDecoder(n_latent, n_counted)

        self.make_views: Callable[..., Views] = permuted_views
        if settings.views == "split":
            self.make_views = SplitViews(settings.input_noise, 1 / (1 + smoothing))
        self.head: nn.Module = nn.Identity()
        if settings.projection_head:
            layers = nn.Linear(n_latent, n_latent), nn.ELU(), nn.Linear(n_latent, n_latent)
            self.head = nn.Sequential(*layers)
        self.clusters = SoftClusters(settings.n_context_clusters, settings.context_sharpness)
        self.global_discriminator, self.context_discriminator = (
            nn.Parameter(nn.init.xavier_uniform_(torch.empty(n_latent, n_latent))) for _ in range(2)
        )

    @torch.no_grad()
    def start_from(self, components: Tensor, counts: Counts | None) -> None:
        """Begin as the best linear model of some spots, so that seeds differ little."""
        self.encoder.start_from(principal_axes(components, components.shape[1])[1])
        alone = SparseMatrix.from_scipy(sparse.eye_array(len(components), dtype=np.float32))
        latent = self.inference(components, alone.to(components.device))["z"]
        self.decoder.start_from(latent - latent.mean(dim=0), components)
        if self.count_decoder is not None and counts is not None:
            self.count_decoder.start_from(latent, counts)

    def _get_inference_input(self, tensors: Batch, **kwargs: Any) -> dict[str, Any]:
        views = {name: tensors.get(name) for name in ("permutation", "core")}
        return {"x": tensors["X"], "graph": tensors["graph"], **views}

    def inference(
        self,
        x: Features,
        graph: SparseMatrix,
        permutation: Tensor | None = None,
        core: Tensor | None = None,
    ) -> dict[str, Any]:
        """The embedding `z`. A `permutation` gives the `views` of training, and `z` among them."""
        if permutation is None:
            return {"z": self.encoder(self.encoder.project(x), graph, graph.values)}
        views = self.make_views(self.encoder, x, graph, permutation)
        if core is not None:
            views = Views(*(view.index_select(0, core) for view in views))
        return {"z": views.decoded, "views": views}

    def _get_generative_input(
        self, tensors: Batch, inference_outputs: dict[str, Any], **kwargs: Any
    ) -> dict[str, Any]:
        return {"z": inference_outputs["z"]}

    def generative(self, z: Tensor) -> dict[str, Any]:
        """`px.mean` is the inputs, as reconstructed from `z`."""
        return {"px": self.decoder.decode(z)}

    def loss(
        self, tensors: Batch, inference_outputs: dict[str, Any], generative_outputs: dict[str, Any]
    ) -> LossOutput:
        """The weighted sum of the four terms (Eq. 16–17), which are also the extra metrics."""
        settings, (real, partner, permuted, decoded) = self.settings, inference_outputs["views"]
        spots = torch.randperm(len(real), device=real.device)[: settings.max_contrast_spots]
        first, second = (self.head(view.index_select(0, spots)) for view in (real, partner))
        context = self.clusters(real)
        error = self.decoder.error(generative_outputs["px"], tensors["targets"])
        if self.count_decoder is not None and (counts := tensors["counts"]) is not None:
            counted = decoded.index_select(0, tensors["counted"])
            error = error + self.count_decoder.error(counted, counts)
        terms = {
            "reconstruction": error,
            "local": local_loss(first, second, settings.temperature),
            "global": global_loss(real, permuted, self.global_discriminator),
            "context": context_loss(real, permuted, context, self.context_discriminator),
        }
        total = sum(getattr(settings, f"{name}_weight") * term for name, term in terms.items())
        return LossOutput(total, error, extra_metrics=terms, n_obs_minibatch=len(real))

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
        root = matrix_root(gram).to(points)
        _, axes, spread = principal_axes(points @ root, len(root))
        return root @ axes / spread**self.settings.latent_whitening
