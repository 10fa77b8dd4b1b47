"""The neighbour vote that smooths labels after clustering."""

import numpy as np
from scipy import sparse


def majority_vote(labels: np.ndarray, neighbors: sparse.csr_array) -> np.ndarray:
    """Give each spot the label that more than half of its labelled neighbours have, if any.

    `labels` are integer codes. Spots with -1 have no label: they neither vote nor get one.
    """
    voters = np.flatnonzero(labels >= 0)
    if len(voters) == 0:
        return labels
    ballots = sparse.csr_array(
        (np.ones(len(voters)), (voters, labels[voters])), shape=(len(labels), labels.max() + 1)
    )
    votes = neighbors @ ballots
    has_majority = 2 * votes.max(axis=1).toarray() > votes.sum(axis=1)
    return np.where(has_majority & (labels >= 0), votes.argmax(axis=1), labels)
