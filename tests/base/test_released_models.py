"""Models that a release saved, with what they gave then. Never regenerate them."""

from pathlib import Path

import numpy as np
import pytest

import tissuevi as tvi

SAVED = Path(__file__).parents[1] / "saved_models"


def results_of(model):
    found = {"latent": model.get_latent_representation(), "loss": model.history["train_loss"]}
    if isinstance(model, tvi.SpatialConvVAE):
        return found | {
            "denoised": model.get_normalized_expression(),
            "modules": model.get_module_scores(),
            "members": model.get_module_genes()["gene"].to_numpy(str),
            "strengths": model.get_module_genes()["strength"],
        }
    other = model.adata.copy()
    other.obs["section"] = "new"
    found |= {
        "labels": model.predict().to_numpy(str),
        "soft": model.predict(soft=True),
        "new": model.predict(other[:100], soft=True),
        "reconstructed": model.get_reconstructed_expression(),
    }
    if model.preprocessor_.modalities[0].known is not None:
        found["novelty"] = model.get_novelty(other[:100])
    return found


@pytest.mark.parametrize(
    "folder", sorted(SAVED.glob("format_*/*")), ids=lambda path: f"{path.parent.name}-{path.name}"
)
def test_a_released_model_loads_whole(folder):
    model = (tvi.SpatialConvVAE if folder.name.startswith("genes") else tvi.GAAEST).load(folder)
    found, stored = results_of(model), np.load(folder / "expected.npz")
    assert len(stored) >= 4
    for name, expected in stored.items():
        if expected.dtype.kind == "U":
            np.testing.assert_array_equal(found[name], expected, err_msg=name)
        else:
            np.testing.assert_allclose(found[name], expected, rtol=1e-3, atol=2e-3, err_msg=name)
    model.train(1, enable_progress_bar=False)
