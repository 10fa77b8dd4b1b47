"""R's mclust, through rpy2."""

import numpy as np

_FIT = """
function(x, n_clusters, seed) {
    suppressPackageStartupMessages(library(mclust))
    if (exists(".Random.seed", globalenv())) {
        state <- get(".Random.seed", globalenv())
        on.exit(assign(".Random.seed", state, globalenv()))
    }
    set.seed(seed)
    fit <- Mclust(x, G = n_clusters, modelNames = if (ncol(x) > 1) "EEE" else "E", verbose = FALSE)
    if (is.null(fit)) numeric() else fit$z
}
"""


def import_r() -> None:
    """Start R, or raise an error that says how to install what is missing."""
    try:
        from rpy2.robjects import packages
    # Without a working R, rpy2 fails at import with errors of several unrelated types.
    except Exception as error:
        raise ImportError(
            "method='mclust' needs R and rpy2. Install R, then the extra: pip install '.[r]' in "
            "the tissuevi folder. method='gmm' fits the same model without R."
        ) from error
    if not packages.isinstalled("mclust"):
        raise ImportError("R lacks the mclust package. Run install.packages('mclust') in R.")


def mclust_responsibilities(points: np.ndarray, n_clusters: int, seed: int) -> np.ndarray:
    """The spots × clusters membership probabilities of mclust's EEE model."""
    from rpy2 import robjects
    from rpy2.robjects import numpy2ri

    with (robjects.default_converter + numpy2ri.converter).context():
        fitted = np.array(robjects.r(_FIT)(points.astype(np.float64), n_clusters, seed % 2**31))
    if fitted.size == 0:
        raise ValueError(f"mclust could not fit {n_clusters} domains. Ask for fewer.")
    return fitted
