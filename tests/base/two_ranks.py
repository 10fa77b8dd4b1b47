"""Run by test_scale.py: trains both models under DDP, and records what each rank saw."""

import torch

import tissuevi as tvi
from tissuevi.convvae._data import GeneDataModule
from tissuevi.gaaest._data import TileDataModule

DDP = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "enable_progress_bar": False}
seen = {"spots": set(), "genes": set()}
make_batch, make_loader = TileDataModule._batch, GeneDataModule.train_dataloader


def recording_batch(self, spots):
    seen["spots"].update(spots.tolist())
    return make_batch(self, spots)


def recording_loader(self):
    loader = make_loader(self)
    seen["genes"].update(loader.dataset)
    return loader


TileDataModule._batch, GeneDataModule.train_dataloader = recording_batch, recording_loader
tissue, planted = (
    tvi.datasets.synthetic_tissue(1600, 150, 4),
    tvi.datasets.planted_patterns(400, 240),
)
model = tvi.tl.spatial_domains(tissue, 4, train_kwargs=DDP)
vae = tvi.tl.gene_patterns(planted, train_kwargs=DDP)
results = {
    **{name: sorted(items) for name, items in seen.items()},
    "weights": {**model.module.state_dict(), **vae.module.state_dict()},
    "labels": tissue.obs["spatial_domain"].tolist(),
    "scores": planted.var["spatial_score"].tolist(),
}
torch.save(results, f"rank{model.trainer.global_rank}.pt")
