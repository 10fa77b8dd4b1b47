"""Run Lightning quietly and repeatably."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch
from lightning import LightningDataModule, LightningModule, Trainer
from lightning.fabric.utilities.warnings import PossibleUserWarning
from scvi.model.base import BaseModelClass
from scvi.train import TrainRunner
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from tissuevi._checks import check_count

_Items = TypeVar("_Items", list, np.ndarray)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch inside the block, and give the caller's random state back after it."""
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        yield


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            # Advice on loader workers and logging intervals: our batches are already in memory.
            warnings.simplefilter("ignore", PossibleUserWarning)
            warnings.filterwarnings("ignore", category=FutureWarning, module="lightning")
            yield
    finally:
        logger.setLevel(level)


class TissueDataModule(LightningDataModule):
    """Splits the data between the ranks itself: Lightning's sampler repeats items to even them."""

    trainer: Trainer

    @property
    def n_ranks(self) -> int:
        """The number of processes that train together."""
        return self.trainer.world_size

    @property
    def device(self) -> torch.device:
        """Where this rank trains."""
        return self.trainer.strategy.root_device

    def own_share(self, items: _Items) -> _Items:
        """The items of this rank. All ranks get equally many, and no two the same."""
        if len(items) < self.n_ranks:
            raise ValueError(f"The data is too small to split between {self.n_ranks} devices.")
        return items[self.trainer.global_rank :: self.n_ranks][: len(items) // self.n_ranks]


class TissuePlan(LightningModule):
    """AdamW, with a rate that falls linearly to zero over the last `decay_share` of the steps."""

    def __init__(
        self, module: nn.Module, *, lr: float, weight_decay: float, decay_share: float
    ) -> None:
        super().__init__()
        self.module = module
        self.lr, self.weight_decay, self.decay_share = lr, weight_decay, decay_share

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
                sync_dist=True,
            )


def run_training(
    model: BaseModelClass,
    plan: TissuePlan,
    data: TissueDataModule,
    max_epochs: int,
    **trainer_kwargs: Any,
) -> None:
    """Train `model.module`, and raise rather than leave it with NaN weights."""
    check_count("max_epochs", max_epochs)
    # scvi leaves a module in evaluation mode after training or loading it.
    model.module.train()
    # scvi would drop the metrics that an earlier training did not have, so we join them here.
    history = model.history_ or {}
    model.history_, model.is_trained_ = None, False
    # A second training draws other noise than the first.
    seed = model.seed_ + 1_000_003 * (1 + len(history.get("train_loss", ())))
    options = {"benchmark": False, "use_distributed_sampler": False, **trainer_kwargs}
    # Lightning picks DDP for several devices anyway. Asked by name, scvi writes log files.
    if options.get("strategy") == "ddp":
        del options["strategy"]
    with seeded(seed), _quiet_lightning():
        TrainRunner(model, plan, data, max_epochs, **options)()
    if not all(tensor.isfinite().all() for tensor in model.module.state_dict().values()):
        raise FloatingPointError(
            "Training diverged, and the model is as it was before. Lower the learning rate with "
            "train(plan_kwargs={'lr': ...})."
        )
    for name, table in (model.history_ or {}).items():
        joined = pd.concat([history.get(name), table.astype(float)], ignore_index=True)
        history[name] = joined.rename_axis("epoch")
    model.history_ = history
