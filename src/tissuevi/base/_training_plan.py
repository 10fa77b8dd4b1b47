"""The optimiser, the losses in `history`, and early stopping."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from scvi.module.base import LossOutput
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the CPU and `device` inside the block, and give their random state back after it."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.set_rng_state(torch.Generator(gpu).manual_seed(seed).get_state(), gpu)
        yield


class TissuePlan(LightningModule):
    """AdamW on the module's loss. The rate falls to zero over the last share of the steps.

    `settings` has that `decay_share`, and the `lr` and `weight_decay` that are not given.
    """

    subject = "the network"

    def __init__(
        self,
        module: nn.Module,
        settings: Any,
        *,
        lr: float | None = None,
        weight_decay: float | None = None,
    ) -> None:
        super().__init__()
        self.module, self.decay_share = module, settings.decay_share
        self.lr = settings.lr if lr is None else lr
        self.weight_decay = settings.weight_decay if weight_decay is None else weight_decay

    def metrics(self, output: LossOutput, part: str) -> dict[str, Tensor]:
        """What `history` gets beside the loss, for the `part` "train" or "validation"."""
        return {}

    def _step(self, batch: Mapping[str, Any], part: str) -> Tensor:
        _, _, output = self.module(batch)
        terms = {f"{part}_loss": output.loss, **self.metrics(output, part)}
        self.record(terms, output.n_obs_minibatch)
        return output.loss

    def training_step(self, batch: Mapping[str, Any], batch_idx: int) -> Tensor:
        """The loss."""
        return self._step(batch, "train")

    def validation_step(self, batch: Mapping[str, Any], batch_idx: int) -> None:
        """With the same noise in every epoch, so that epochs can be compared."""
        with seeded(batch_idx, self.device):
            self._step(batch, "validation")

    def configure_optimizers(self) -> Any:
        """The optimiser and its schedule."""
        trained = [weight for weight in self.module.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(trained, self.lr, weight_decay=self.weight_decay, fused=True)
        n_steps = self.trainer.estimated_stepping_batches
        n_decaying = max(self.decay_share * n_steps, 1)
        schedule = LambdaLR(optimizer, lambda step: min(1, (n_steps - step) / n_decaying))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def on_train_end(self) -> None:
        """DDP keeps the weights equal on all ranks, but not batch normalisation's statistics."""
        for name, buffer in self.module.named_buffers():
            if "running_" in name:
                buffer.copy_(self.trainer.strategy.reduce(buffer.clone()))

    def record(self, terms: Mapping[str, Tensor], batch_size: int) -> None:
        """Add `terms` to `model.history`; the total also goes to the progress bar."""
        for name, value in terms.items():
            self.log(
                name,
                value.detach(),
                on_step=False,
                on_epoch=True,
                batch_size=batch_size,
                prog_bar=name == "train_loss",
                sync_dist=self.trainer.world_size > 1,
            )


class StopAtBest(EarlyStopping):
    """Ends on the weights that did best. scvi's early stopping would keep the last ones."""

    _best_weights: dict[str, Tensor] | None = None

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        if self.wait_count == 0:
            self._best_weights = deepcopy(pl_module.state_dict())

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._best_weights is not None:
            pl_module.load_state_dict(self._best_weights)
