import os

import numpy as np
import pytest
import torch

SLURM = {"SLURM_NTASKS": "8", "SLURM_JOB_NAME": "run", "SLURM_PROCID": "0", "SLURM_NODEID": "0"}
LSF = {
    "LSB_JOBID": "1",
    "LSB_DJOB_RANKFILE": "none",
    "JSM_NAMESPACE_LOCAL_RANK": "0",
    "JSM_NAMESPACE_SIZE": "8",
}


@pytest.mark.parametrize("job", [SLURM, LSF])
def test_one_device_ignores_the_scheduler(tissue, train_gaaest, monkeypatch, job):
    expected = train_gaaest(tissue, 2).get_latent_representation()
    for name, value in job.items():
        monkeypatch.setenv(name, value)
    np.testing.assert_allclose(
        train_gaaest(tissue, 2).get_latent_representation(), expected, atol=1e-3
    )
    assert job.items() <= os.environ.items()


def test_unusable_gpus_are_left_alone(tissue, train_gaaest, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    for name in ("get_rng_state", "manual_seed_all"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: pytest.fail("touched a GPU"))
    model = train_gaaest(tissue, 1)
    assert model.device.type == "cpu"
    with pytest.raises(ValueError, match="only CPUs and CUDA GPUs"):
        model.train(accelerator="mps")
