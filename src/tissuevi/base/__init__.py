"""What the models share: data registration, training and saving."""

from ._model import TissueModel
from ._training import TissueDataModule, TissuePlan, run_training, seeded

__all__ = [
    "TissueDataModule",
    "TissueModel",
    "TissuePlan",
    "run_training",
    "seeded",
]
