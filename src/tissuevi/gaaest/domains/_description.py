"""Sentences for a methods section on how the domains were found."""

_METHODS = {
    "consensus": "a consensus of Gaussian mixtures in which spots lean towards their neighbours",
    "gmm": "a Gaussian mixture with one shared covariance",
    "mclust": "model EEE of mclust (Scrucca et al. 2016)",
    "leiden": "Leiden clustering (Traag et al. 2019)",
}


def found_by(method: str, n_asked: int | None, n_found: int, smoothing: float | None) -> str:
    """Of a clustering. Without a `smoothing`, that was measured."""
    if n_found == 1:
        return "No spatial structure was found, so all spots form one domain."
    scale = (
        "as far as was measured to suit the tissue"
        if smoothing is None
        else f"by {smoothing:g} steps"
    )
    count = (
        "was chosen by the agreement of repeated clusterings" if n_asked is None else "was given"
    )
    return (
        f"The embedding was smoothed {scale}, and divided into {n_found} domains by "
        f"{_METHODS[method]}. Their number {count}."
    )


def learned_from(n_marks: int, n_classes: int, n_new: int) -> str:
    """Of domains from marks."""
    further = f", and {n_new} more were sought in tissue that no mark explained" if n_new else ""
    return f"{n_classes} domains were learned from {n_marks:,} marked spots{further}."
