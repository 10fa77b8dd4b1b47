"""How SpatialConvVAE is optimised: first the autoencoder, then its denoiser."""

from typing import Any

from scvi.module.base import LossOutput
from torch import Tensor, nn
from torch.optim import Optimizer

from tissuevi.base import TissuePlan

from ._data import HELD_OUT_SHARE
from ._module import SpatialConvVAEModule
from ._presets import TrainingSettings


class SpatialConvVAETrainingPlan(TissuePlan):
    """Adam on the ELBO."""

    module: SpatialConvVAEModule

    def setup(self, stage: str) -> None:
        """Freeze the denoiser, for whose gradients DDP would otherwise wait."""
        self.module.train_only(denoiser=False)

    def metrics(self, output: LossOutput, part: str) -> dict[str, Tensor]:
        """The terms under scvi's names."""
        return {
            f"elbo_{part}": output.loss,
            f"reconstruction_loss_{part}": output.reconstruction_loss_sum / output.n_obs_minibatch,
            f"kl_local_{part}": output.kl_local_sum / output.n_obs_minibatch,
        }


class DenoiserTrainingPlan(TissuePlan):
    """Predict the held-out counts from the seen ones, with the linear path frozen."""

    subject = "the denoiser"
    module: SpatialConvVAEModule

    def __init__(self, module: SpatialConvVAEModule) -> None:
        super().__init__(module, TrainingSettings(lr=0.025, decay_share=0.7))

    def setup(self, stage: str) -> None:
        """Freeze the linear path."""
        self.module.train_only(denoiser=True)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Make all steps weigh alike, so that a batch with one huge gene cannot upset the rest."""
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1e-2)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        """Half the Poisson deviance of the held-out counts, per gene."""
        seen, held_out, weights = batch
        sizes = self.module.sizes * (HELD_OUT_SHARE / (1 - HELD_OUT_SHARE))
        mean = self.module.denoise(seen) * sizes + 1e-12
        deviance = mean - held_out + held_out * ((held_out + 1e-12) / mean).log()
        loss = (deviance.sum(dim=0) * weights).mean()
        self.record({"denoiser_loss": loss}, seen.shape[1])
        return loss
