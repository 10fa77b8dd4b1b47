"""Run Lightning quietly and repeatably."""

import time
from contextlib import ExitStack
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from scvi.model.base import BaseModelClass
from scvi.train import TrainRunner

from tissuevi.data import check_count

from ._machine import has_live_output, on_this_machine
from ._training_plan import StopAtBest, TissuePlan, seeded


class Split(NamedTuple):
    """The shares for training and for validation. What they leave is the test set."""

    train: float | None
    validation: float

    @classmethod
    def checked(cls, train_size: float | None, validation_size: float | None, usual: float) -> Self:
        """As in scvi-tools: either size alone takes what the other leaves."""
        if validation_size is None:
            validation_size = usual if train_size is None else 1 - train_size
        if train_size is not None and not 0 < train_size <= 1:
            raise ValueError(f"train_size must be above 0 and at most 1, not {train_size!r}.")
        if not 0 <= validation_size < 1 or (train_size or 0) + validation_size > 1 + 1e-9:
            raise ValueError(
                f"validation_size must be from 0 to below 1, and with train_size at most 1, not "
                f"{validation_size!r}."
            )
        return cls(train_size, validation_size)

    def of(self, items: np.ndarray) -> list[np.ndarray]:
        """The shuffled `items` for training, validation and test."""
        n_validation = min(round(self.validation * len(items)), len(items) - 1)
        n_train = len(items) if self.train is None else max(round(self.train * len(items)), 1)
        validation, train, test = np.split(items, [n_validation, n_validation + n_train])
        return [train, validation, test]


class TissueDataModule(LightningDataModule):
    """Splits the data between the ranks itself: Lightning's sampler repeats items to even them."""

    trainer: Trainer
    val_idx: np.ndarray = np.empty(0, np.intp)

    @property
    def n_ranks(self) -> int:
        """The number of processes that train together."""
        return self.trainer.world_size

    @property
    def device(self) -> torch.device:
        """Where this rank trains."""
        return self.trainer.strategy.root_device

    def own_share[Items: (list, np.ndarray)](self, items: Items) -> Items:
        """The items of this rank. All ranks get equally many, and no two the same."""
        if len(items) < self.n_ranks:
            raise ValueError(f"The data is too small to split between {self.n_ranks} devices.")
        return items[self.trainer.global_rank :: self.n_ranks][: len(items) // self.n_ranks]


class _SeedDevice(Callback):
    """Seeds a GPU once training is on it, so that no other is touched."""

    def __init__(self, seed: int) -> None:
        self._seed, self._undo = seed, ExitStack()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (device := trainer.strategy.root_device).type == "cuda":
            self._undo.enter_context(seeded(self._seed, device))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._undo.close()


class _History(Logger):
    """scvi's own logger enlarges a table for every value, which slows a short training."""

    name, version = "history", 0

    def __init__(self) -> None:
        self._rows: list[dict[str, float]] = []

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """The model keeps its own."""

    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        self._rows.append(metrics)

    @property
    def history(self) -> dict[str, pd.DataFrame]:
        table = pd.DataFrame(self._rows)
        return {name: table[[name]].dropna() for name in table if name not in ("epoch", "step")}


def run_training(
    model: BaseModelClass,
    plan: TissuePlan,
    data: TissueDataModule,
    max_epochs: int,
    early_stopping: bool = False,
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
    options["callbacks"] = list(options.get("callbacks") or [])
    if not options.keys() & {"logger", "log_save_dir", "strategy"}:
        options["logger"] = _History()
    stopping = {"monitor": "validation_loss", "patience": max(2, max_epochs // 5)}
    for name in ("monitor", "patience", "min_delta", "mode"):
        if f"early_stopping_{name}" in options:
            stopping[name] = options.pop(f"early_stopping_{name}")
    if len(data.val_idx):
        options.setdefault("check_val_every_n_epoch", 1)
    if early_stopping and (len(data.val_idx) or "validation" not in str(stopping["monitor"])):
        is_strict = options.get("check_val_every_n_epoch", 1) == 1
        stop = StopAtBest(**stopping, strict=is_strict, check_on_train_epoch_end=True)  # type: ignore[arg-type]
        options["callbacks"].append(stop)
    options["callbacks"].append(_SeedDevice(seed))
    wants_progress, start = options.get("enable_progress_bar", True), time.perf_counter()
    options["enable_progress_bar"] = wants_progress and has_live_output()
    with seeded(seed), on_this_machine(options) as fitting:
        TrainRunner(model, plan, data, max_epochs, **fitting)()
    if wants_progress and not has_live_output() and model.trainer.is_global_zero:
        n_epochs, seconds = model.trainer.current_epoch, time.perf_counter() - start
        print(
            f"Trained {plan.subject}: {n_epochs}/{max_epochs} epochs in {seconds:.1f} s.",
            flush=True,
        )
    if not all(tensor.isfinite().all() for tensor in model.module.state_dict().values()):
        raise FloatingPointError(
            "Training diverged, and the model is as it was before. Lower the learning rate with "
            "train(plan_kwargs={'lr': ...})."
        )
    for name, table in (model.history_ or {}).items():
        joined = pd.concat([history.get(name), table.astype(float)], ignore_index=True)
        history[name] = joined.rename_axis("epoch")
    model.history_ = history
