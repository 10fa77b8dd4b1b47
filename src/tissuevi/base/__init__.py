"""What the models share: the scvi-tools registry, training and saving."""

from ._manager import reading_once
from ._model import Indices, TissueModel, flat_view, with_choices
from ._storage import Stage
from ._training import Split, TissueDataModule, run_training
from ._training_plan import TissuePlan, seeded
