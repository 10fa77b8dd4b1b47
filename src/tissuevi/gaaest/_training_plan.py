"""How GAAEST is optimised."""

from torch import Tensor

from tissuevi.base import TissuePlan

from ._module import Batch, GAAESTModule


class GAAESTTrainingPlan(TissuePlan):
    """Adam on the module's weighted losses. Arguments left out come from its recipe."""

    def __init__(
        self, module: GAAESTModule, *, lr: float | None = None, weight_decay: float | None = None
    ) -> None:
        recipe = module.recipe
        super().__init__(
            module,
            lr=recipe.lr if lr is None else lr,
            weight_decay=recipe.weight_decay if weight_decay is None else weight_decay,
            decay_share=recipe.decay_share,
        )

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Record each term as `<name>_loss`, and return the total."""
        terms = self.module(batch)
        self.record(
            {f"{name}_loss": term for name, term in terms.items()}, batch["targets"].shape[0]
        )
        return terms["train"]
