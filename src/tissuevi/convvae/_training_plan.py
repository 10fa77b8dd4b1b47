"""How SpatialConvVAE is optimised: first the autoencoder, then its denoiser."""

from copy import deepcopy
from math import inf

from torch import Tensor

from tissuevi.base import TissuePlan, seeded

from ._data import HELD_OUT_SHARE
from ._module import SpatialConvVAEModule


class SpatialConvVAETrainingPlan(TissuePlan):
    """Adam on the ELBO.

    With a `patience`, training stops after that many epochs without a gain on the held-out genes,
    and ends on the weights that did best. scvi's early stopping would keep the last ones.
    """

    module: SpatialConvVAEModule

    def __init__(
        self,
        module: SpatialConvVAEModule,
        patience: int | None,
        *,
        lr: float | None = None,
        weight_decay: float = 0.0,
    ) -> None:
        recipe = module.recipe
        lr = recipe.lr if lr is None else lr
        super().__init__(module, lr=lr, weight_decay=weight_decay, decay_share=recipe.decay_share)
        self.patience, self.best_elbo, self.best_epoch = patience, inf, 0
        self.best_state: dict[str, Tensor] | None = None

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        """Record the terms under scvi's names, and return the negative ELBO."""
        terms = self.module(*batch)
        named = {f"{name}_train": term for name, term in terms.items()}
        self.record({"train_loss": terms["elbo"], **named}, batch[0].shape[1])
        return terms["elbo"]

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        """With the same noise in every epoch, so that epochs can be compared."""
        with seeded(batch_idx):
            terms = self.module(*batch)
        self.record({f"{name}_validation": term for name, term in terms.items()}, batch[0].shape[1])

    def setup(self, stage: str) -> None:
        """Freeze the denoiser, for whose gradients DDP would otherwise wait."""
        self.module.train_only(denoiser=False)

    def on_validation_end(self) -> None:
        """Remember the best weights, and stop when they are too old."""
        if self.patience is None:
            return
        elbo = float(self.trainer.callback_metrics["elbo_validation"])
        if elbo < self.best_elbo:
            self.best_elbo, self.best_epoch = elbo, self.current_epoch
            self.best_state = deepcopy(self.module.state_dict())
        self.trainer.should_stop |= self.current_epoch - self.best_epoch >= self.patience

    def on_fit_end(self) -> None:
        """Go back to the best weights."""
        if self.best_state is not None:
            self.module.load_state_dict(self.best_state)


class DenoiserTrainingPlan(TissuePlan):
    """Predict the held-out counts from the seen ones, with the autoencoder frozen."""

    module: SpatialConvVAEModule

    def __init__(self, module: SpatialConvVAEModule) -> None:
        super().__init__(module, lr=1e-2, weight_decay=0.0, decay_share=0.7)

    def setup(self, stage: str) -> None:
        """Freeze the autoencoder."""
        self.module.train_only(denoiser=True)

    def training_step(self, batch: tuple[Tensor, Tensor, Tensor], batch_idx: int) -> Tensor:
        """Half the Poisson deviance of the held-out counts, per gene."""
        seen, held_out, weights = batch
        sizes = self.module.sizes * (HELD_OUT_SHARE / (1 - HELD_OUT_SHARE))
        mean = self.module.denoise(seen) * sizes + 1e-12
        deviance = mean - held_out + held_out * ((held_out + 1e-12) / mean).log()
        loss = (deviance.sum(dim=0) * weights).mean()
        self.record({"denoiser_loss": loss}, seen.shape[1])
        return loss
