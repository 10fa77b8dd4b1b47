"""Tiles, pools, backed files and devices."""

import os
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.metrics import adjusted_rand_score as ari
from torch.utils._python_dispatch import TorchDispatchMode

import tissuevi as tvi
from tissuevi.base import Split
from tissuevi.data import _expression, _tables
from tissuevi.gaaest import _data
from tissuevi.gaaest.preprocessing import _inputs, _preprocessor
from tissuevi.spatial._tiling import Tiling

QUIET = {"train_kwargs": {"enable_progress_bar": False}}


def loader_of(model, batch_size):
    return model._tiles(batch_size, Split(None, 0))


def test_tiles_are_compact_cover_every_spot_and_stay_in_their_section():
    rng = np.random.default_rng(0)
    points, samples = rng.uniform(size=(4000, 2)), np.arange(4000) % 2
    tiling = Tiling(points, samples)
    tiles = tiling.tiles(130)
    np.testing.assert_array_equal(np.sort(np.concatenate(tiles)), np.arange(4000))
    assert all(len(tile) <= 130 and np.ptp(samples[tile]) == 0 for tile in tiles)
    assert max(np.ptp(points[tile], axis=0).max() for tile in tiles) < 0.35
    sample = tiling.sample(1000, 64)
    assert 900 < len(sample) < 1100
    assert np.histogram2d(*points[sample].T, bins=2)[0].min() > 120


def test_large_data_is_tiled_and_sampled_without_being_asked(monkeypatch):
    monkeypatch.setattr(_data, "SPOTS_PER_STEP", 400)
    monkeypatch.setattr(_inputs, "SPOTS_PER_PASS", 700)
    monkeypatch.setattr(_preprocessor, "MAX_FITTED_SPOTS", 2000)
    adata = tvi.datasets.synthetic_tissue(4900, 150, 4)
    model = tvi.tl.spatial_domains(adata, 4, **QUIET)
    assert ari(adata.obs["domain"], adata.obs["spatial_domain"]) > 0.85
    assert model.trainer.global_step == 48
    whole = model.get_latent_representation(batch_size=5000)
    np.testing.assert_allclose(adata.obsm["X_gaaest"], whole, atol=1e-4)


def test_training_is_longer_only_where_there_are_batches(monkeypatch):
    monkeypatch.setattr(_data, "SPOTS_PER_STEP", 400)
    study, epochs = tvi.datasets.synthetic_study(2, 1600, 30, 3), []
    for key in ("sample_key", "batch_key"):
        tvi.GAAEST.setup_anndata(study, **{key: "section"})
        epochs.append(loader_of(tvi.GAAEST(study), None).epochs_for(64))
    assert epochs == [8, 16]


def test_a_training_tile_has_the_halo_that_makes_it_exact(tissue, train_gaaest):
    model = train_gaaest(tissue, 3, n_layers=2)
    loader = loader_of(model, 100)
    loader.trainer = model.trainer
    spots = loader.groups(1)[0]
    batch = loader._batch(spots)
    found = model.module.inference(batch["X"], batch["graph"])["z"][batch["core"]].detach()
    assert len(spots) < len(batch["X"]) < 400
    np.testing.assert_allclose(found, model.get_latent_representation(indices=spots), atol=1e-4)


def test_shallow_bins_are_pooled_and_every_one_gets_a_result(tmp_path):
    adata = tvi.datasets.synthetic_tissue(16_900, 600, 4, layout="square", depth=8)
    model = tvi.tl.spatial_domains(adata, 4, **QUIET)
    assert model.recipe_.pool_size >= 4
    assert ari(adata.obs["domain"], adata.obs["spatial_domain"]) > 0.8
    assert adata.obsm["X_gaaest"].shape == (16_900, 32)
    assert adata.obs["spatial_domain"].value_counts(sort=False).is_monotonic_decreasing
    attention = model.get_attention()
    np.testing.assert_allclose(attention.sum(axis=1), 1, rtol=1e-5)
    rows, columns = attention.nonzero()
    assert np.abs(adata.obsm["spatial"][rows] - adata.obsm["spatial"][columns]).max() < 900
    model.save(tmp_path)
    again = tvi.GAAEST.load(tmp_path).predict(adata[::-1])
    assert (again[adata.obs_names] == adata.obs["spatial_domain"]).mean() > 0.999


@pytest.mark.parametrize("store", [sparse.csr_matrix, np.asarray])
def test_a_backed_file_is_read_in_blocks_and_gives_the_same_result(store, tmp_path, monkeypatch):
    monkeypatch.setattr(_expression, "BLOCK_ENTRIES", 2000)
    study = tvi.datasets.synthetic_study(2, 400, 80, 3)
    study.X = store(study.X.toarray())
    study.write_h5ad(path := tmp_path / "study.h5ad")
    before, backed = path.read_bytes(), ad.read_h5ad(path, backed="r")
    tvi.tl.spatial_domains(study, 3, batch_key="section", **QUIET)

    heights, as_csr = [], _expression.as_csr
    monkeypatch.setattr(
        _expression, "as_csr", lambda x, **_: heights.append(x.shape[0]) or as_csr(x)
    )
    model = tvi.tl.spatial_domains(backed, 3, batch_key="section", **QUIET)
    assert max(heights) <= 100
    np.testing.assert_allclose(backed.obsm["X_gaaest"], study.obsm["X_gaaest"], atol=1e-4)
    pd.testing.assert_frame_equal(*map(tvi.tl.domain_markers, (backed, study)))
    model.save(tmp_path / "model")
    assert backed.isbacked
    assert path.read_bytes() == before


def test_a_table_that_cannot_fit_is_refused_with_its_size(tissue, train_gaaest, monkeypatch):
    model = train_gaaest(tissue, 1)
    monkeypatch.setattr(_tables, "MAX_TABLE_GB", 1e-5)
    with pytest.raises(ValueError, match=r"400 spots × \d+ genes would take .*gene_list"):
        model.get_reconstructed_expression()
    assert model.get_reconstructed_expression(indices=range(10)).shape[0] == 10
    assert model.get_reconstructed_expression(gene_list=["gene3"]).shape == (400, 1)


def test_results_follow_data_and_weights_that_are_edited_in_place(tissue, train_gaaest):
    model = train_gaaest(tissue, 3)
    seen = [model.get_latent_representation()]
    for array in (tissue.X.data, tissue.obsm["spatial"], model.module.encoder.layers[0].bias.data):
        array[:5] += 900
        seen.append(model.get_latent_representation())
        assert not np.allclose(*seen[-2:])


class HostReads(TorchDispatchMode):
    """Counts the operations that would make the host wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        is_masking = name == "index" and any(getattr(x, "dtype", 0) is torch.bool for x in args[1])
        if is_masking or name in (
            "_local_scalar_dense",
            "nonzero",
            "bincount",
            "_unique2",
            "equal",
        ):
            self.counts[name] += 1
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_a_training_step_never_waits_for_the_device(tissue, train_gaaest, train_vae, preset):
    model, vae = train_gaaest(tissue, 1, preset=preset), train_vae(tissue, 1, preset=preset)
    loader = loader_of(model, 100)
    loader.trainer = model.trainer
    batch, counts = loader._batch(np.arange(100)), torch.tensor(tissue.X.toarray()).float()
    vae.module.requires_grad_()
    with HostReads() as reads:
        model.module.train()(batch)[2].loss.backward()
        (vae.module({"X": counts.T})[2].loss + vae.module.denoise(counts).sum()).backward()
        assert not reads.counts
        counts.sum().item()
    assert reads.counts


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_models_train_on_the_gpu_and_load_on_the_cpu(tissue, tmp_path):
    model, vae = tvi.tl.spatial_domains(tissue, 3), tvi.tl.gene_patterns(tissue)
    assert ari(tissue.obs["domain"], tissue.obs["spatial_domain"]) > 0.7
    for trained in (model, vae):
        assert "cuda" in str(trained.device)
        trained.save(tmp_path, overwrite=True)
        loaded = type(trained).load(tmp_path, tissue, accelerator="cpu")
        latents = (each.get_latent_representation() for each in (trained, loaded))
        np.testing.assert_allclose(*latents, atol=1e-2)


def test_two_processes_split_the_data_and_agree(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "OMP_NUM_THREADS": "1"}
    script = Path(__file__).with_name("two_ranks.py")
    subprocess.run(
        [sys.executable, script],
        cwd=tmp_path,
        env=os.environ | environment,
        check=True,
        timeout=400,
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["rank0.pt", "rank1.pt"]
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    for items, count in (("spots", 1600), ("genes", 228)):
        assert not set(first[items]) & set(second[items])
        assert len(first[items]) + len(second[items]) == count
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)

    tissue, planted = (
        tvi.datasets.synthetic_tissue(1600, 150, 4),
        tvi.datasets.planted_patterns(400, 240),
    )
    tvi.tl.spatial_domains(tissue, 4, **QUIET)
    alone = ari(tissue.obs["domain"], tissue.obs["spatial_domain"])
    assert ari(tissue.obs["domain"], first["labels"]) > alone - 0.03 > 0.7
    tvi.tl.gene_patterns(planted, **QUIET)
    assert np.corrcoef(planted.var["spatial_score"], first["scores"])[0, 1] > 0.95
