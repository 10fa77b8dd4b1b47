"""What the models share: data registration, training and saving."""

from ._model import TissueModel
from ._training import TissuePlan, run_training, seeded

__all__ = ["TissueModel", "TissuePlan", "run_training", "seeded"]
