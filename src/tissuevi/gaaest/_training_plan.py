"""How GAAEST is optimised."""

from dataclasses import dataclass

from scvi.module.base import LossOutput
from torch import Tensor

from tissuevi.base import TissuePlan


@dataclass(frozen=True)
class TrainingSettings:
    """The defaults are those of the default preset."""

    max_training_spots: int | None = 65_536
    n_steps: int = 48
    lr: float = 2.5e-2
    weight_decay: float = 0
    decay_share: float = 2 / 3  # the last share of the steps, in which the rate falls to zero


class GAAESTTrainingPlan(TissuePlan):
    """Adam on the module's weighted losses."""

    def metrics(self, output: LossOutput, part: str) -> dict[str, Tensor]:
        """Each term as `<name>_loss`, followed by `_validation` for held-out spots."""
        suffix = "" if part == "train" else f"_{part}"
        return {f"{name}_loss{suffix}": term for name, term in output.extra_metrics.items()}
