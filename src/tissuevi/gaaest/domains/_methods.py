"""The clustering methods that see no coordinates. To add one, give it a row in `METHODS`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from tissuevi.data import check_choice, check_count
from tissuevi.linalg import principal_axes

from ._leiden import import_igraph, leiden_labels
from ._logistic import logistic_regression
from ._mclust import import_r, mclust_responsibilities
from ._mixture import discriminant, fit_mixture, ward_start

MAX_DOMAINS = 100
# The paper's number.
N_COMPONENTS = 20


class Method(NamedTuple):
    """`fit(scores, n_domains, seed)` gives labels, or the memberships of a Gaussian mixture.

    The scores are principal components. `require` raises if something is not installed.
    """

    fit: Callable[[Tensor, int, int], Any]
    require: Callable[[], Any] = lambda: None


def _gmm(scores: Tensor, n_domains: int, seed: int) -> Tensor:
    spread = scores.std(dim=0, correction=0)
    # Half whitened, as mclust prepares the data for its own tree.
    start = ward_start(scores / spread.sqrt(), n_domains, Generator().manual_seed(seed))
    return fit_mixture(scores / spread, start, spread)[0]


METHODS = {
    "gmm": Method(_gmm),
    "mclust": Method(lambda x, *rest: mclust_responsibilities(x.cpu().numpy(), *rest), import_r),
    "leiden": Method(lambda x, *rest: leiden_labels(x.cpu().numpy(), *rest), import_igraph),
}


def check_request(n_domains: int | None, method: str, n_spots: int) -> None:
    """Refuse a clustering that cannot be done."""
    check_choice("method", method, ["consensus", *METHODS])
    if n_domains is not None:
        check_count("n_domains", n_domains, minimum=2)
    if (n_domains or 2) > (limit := min(n_spots // 2, MAX_DOMAINS)):
        raise ValueError(
            f"n_domains={n_domains} is too many for {n_spots} spots. Ask for at most {limit}."
        )
    if method in METHODS:
        METHODS[method].require()


def linear_rule(method: str, points: Tensor, n_domains: int, seed: int) -> tuple[Tensor, Tensor]:
    """The slopes and intercepts that give the method's clusters."""
    # With too few spots for the dimensions, the shared covariance would be singular.
    n_components = min(N_COMPONENTS, max((len(points) - n_domains) // 2, 1))
    mean, axes, spread = principal_axes(points, n_components)
    scores = (points - mean) @ axes
    found = torch.as_tensor(METHODS[method].fit(scores, n_domains, seed), device=points.device)
    if found.ndim == 1:
        return logistic_regression(points.float(), found)
    slopes, intercepts, _ = discriminant(scores / spread, found)
    slopes = (axes / spread) @ slopes
    return slopes, intercepts - mean @ slopes
