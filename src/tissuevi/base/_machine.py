"""Fit the training to the machine: its devices, its job scheduler and where output goes."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch.plugins.environments import LightningEnvironment
from rich.console import Console

# What makes Lightning take one process for a rank of a SLURM or an LSF job.
_SCHEDULER_VARIABLES = ("SLURM_NTASKS", "LSB_JOBID")


def usable_accelerator(accelerator: str) -> str:
    """`"cuda"` or `"cpu"`. Other devices, such as Apple's, lack the sparse operations."""
    if accelerator == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if accelerator == "gpu" and not torch.backends.mps.is_available():
        return "cuda"
    if accelerator not in ("cpu", "cuda"):
        raise ValueError(
            f"accelerator={accelerator!r} cannot be used: the models need sparse operations that "
            "only CPUs and CUDA GPUs have. Pass 'auto' or 'cpu'."
        )
    return accelerator


def has_live_output() -> bool:
    """Whether a progress bar can be redrawn, as in a terminal or a notebook but not in a log."""
    console = Console()
    return console.is_terminal or console.is_jupyter


@contextmanager
def on_this_machine(options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the trainer's `options`, such that one device is used whatever job it is part of."""
    devices, hidden = options["devices"], {}
    is_alone = (len(devices) if isinstance(devices, list) else devices) in (1, "1")
    # Asking whether CUDA works would keep several devices from forking.
    if is_alone or options["accelerator"] != "auto":
        options = {**options, "accelerator": usable_accelerator(options["accelerator"])}
    if (
        is_alone
        and options.get("num_nodes", 1) == 1
        and not options.keys() & {"strategy", "plugins"}
    ):
        options["plugins"] = [LightningEnvironment()]
        hidden = {name: os.environ.pop(name) for name in _SCHEDULER_VARIABLES if name in os.environ}
    # Lightning picks DDP for several devices anyway. Asked by name, scvi writes log files.
    if options.get("strategy") == "ddp":
        options = {name: value for name, value in options.items() if name != "strategy"}
    try:
        with _quiet_lightning():
            yield options
    finally:
        os.environ.update(hidden)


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
