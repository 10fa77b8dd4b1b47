"""What the models share: data registration, training and saving."""

from ._model import TissueModel, modality_names
from ._training import TissueDataModule, TissuePlan, run_training, seeded

__all__ = [
    "TissueDataModule",
    "TissueModel",
    "TissuePlan",
    "modality_names",
    "run_training",
    "seeded",
]
