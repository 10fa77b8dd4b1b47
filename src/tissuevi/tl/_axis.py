"""A continuous coordinate across layers."""

from collections.abc import Sequence
from math import ceil

import numpy as np
import torch
from anndata import AnnData
from scipy import sparse, special, stats
from sklearn.decomposition import TruncatedSVD
from sklearn.preprocessing import normalize
from torch import Generator, Tensor

from tissuevi.data import (
    Data,
    check_key,
    keys,
    one_modality,
    read_expression,
    run_setting,
    spot_table,
)
from tissuevi.linalg import group_means, kmeans
from tissuevi.spatial import USUAL, Smoothing

from ._geometry import in_domains, linked_layout

N_LANDMARKS, MAX_FITTED_SPOTS = 150, 30_000
N_STEPS, N_NEAREST, N_MODES = 6, 4, 10


def _embedding(adata: Data, table: AnnData, key: str, use_rep: str | None) -> np.ndarray:
    name = use_rep or run_setting(table, key, "use_rep", keys.SPOT_LATENT)
    if use_rep is not None or name in table.obsm:
        check_key("use_rep", name, table.obsm, "adata.obsm")
        return np.asarray(table.obsm[name], np.float32)
    where, source = one_modality(adata, None)
    counts = read_expression(source, None, "intensities", where).rows(np.arange(table.n_obs))
    return TruncatedSVD(min(20, source.n_vars - 1), random_state=0).fit_transform(
        normalize(counts, "l1").sqrt()
    )


def _diffusion_map(points: Tensor, landmarks: Tensor) -> np.ndarray:
    """Coordinates in which distance is the time that a random walk takes between the points."""
    near = [
        torch.cdist(part, landmarks).topk(min(N_NEAREST, len(landmarks)), largest=False)
        for part in points.split(50_000)
    ]
    distances, found = (torch.cat(each).numpy() for each in zip(*near, strict=True))
    weights = special.softmax(-((distances / (distances[:, :1] + 1e-9)) ** 2), axis=1)
    pointers = np.arange(0, found.size + 1, found.shape[1])
    shares = sparse.csr_array(
        (weights.ravel(), found.ravel(), pointers), (len(points), len(landmarks))
    )
    # A faint link between all landmarks keeps separate kinds of tissue a finite time apart.
    linked = (shares.T @ shares).toarray().astype(float) + 1e-4 * len(points) / len(landmarks) ** 2
    roots = np.sqrt(linked.sum(axis=1))
    values, modes = np.linalg.eigh(linked / roots / roots[:, None])
    values, modes = values[-2::-1][:N_MODES], modes[:, -2::-1][:, :N_MODES]
    return shares @ (modes / roots[:, None] * values / (1 - values))


def domain_axis(
    adata: Data,
    start: str | Sequence[str],
    key: str = keys.DOMAIN,
    *,
    use_rep: str | None = None,
    spatial_key: str | None = None,
    sample_key: str | None = None,
    key_added: str = keys.AXIS,
) -> None:
    """Order the spots across layers, by diffusion pseudotime on the smoothed embedding.

    The axis follows expression, so it means the same in every section. It suits tissue whose
    domains form a sequence, such as cortex, mucosa or a liver lobule.

    Parameters
    ----------
    adata
        Gains `obs[key_added]`, from 0 at `start` to 1: the share of spots that lie nearer to it.
    start
        The domain at one end.
    key, spatial_key, sample_key
        See `domain_pieces`.
    use_rep
        The embedding in `obsm`. By default that of the run, or else components of the counts.
    key_added
        The `obs` column for the axis.
    """
    table = spot_table(adata)
    is_start = in_domains(table, key, start) == 1
    smoothing = Smoothing(
        linked_layout(table, key, spatial_key, sample_key)[2], USUAL.diffusion_rate
    )
    points = smoothing(torch.tensor(_embedding(adata, table, key, use_rep)), N_STEPS)
    fitted, rng = points[:: ceil(len(points) / MAX_FITTED_SPOTS)], Generator().manual_seed(0)
    clusters = kmeans(fitted, min(N_LANDMARKS, ceil(len(fitted) / 10)), 10, rng)
    positions = _diffusion_map(points, group_means(fitted, clusters)[0])
    # The root is the end of the start domain that lies farthest from the rest of the tissue.
    outwards = np.linalg.norm(positions[is_start] - positions.mean(axis=0), axis=1)
    root = positions[is_start][outwards >= np.quantile(outwards, 0.8)].mean(axis=0)
    times = torch.tensor(np.linalg.norm(positions - root, axis=1, keepdims=True)).float()
    ranks = stats.rankdata(smoothing(times, N_STEPS / 2)[:, 0].numpy(), method="min") - 1
    adata.obs[key_added] = ranks / max(ranks.max(), 1)
