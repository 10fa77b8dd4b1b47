import anndata as ad
import numpy as np
import pytest
from spatialdata import SpatialData
from spatialdata.models import Image2DModel, ShapesModel, TableModel
from spatialdata.transformations import Affine

import tissuevi as tvi


@pytest.fixture
def stained():
    """Rare genes that follow a spot-by-spot texture, which the image shows."""
    rng = np.random.default_rng(0)
    dark = rng.random((50, 50)) < 0.5
    stain = np.where(dark[..., None], [0.4, 0.1, 0.6], [0.9, 0.5, 0.7])
    image = np.full((700, 800, 3), 0.9)
    image[20:520, 220:720] = stain.repeat(10, axis=0).repeat(10, axis=1)
    row, column = np.indices(dark.shape).reshape(2, -1)
    rates = np.where(dark.reshape(-1, 1) == (np.arange(100) % 2), 0.3, 0.15)
    library = {"images": {"hires": image}, "scalefactors": {"tissue_hires_scalef": 0.5}}
    return ad.AnnData(
        rng.poisson(rates),
        layers={"truth": rates},
        obsm={"spatial": 2.0 * np.column_stack([225 + 10 * column, 25 + 10 * row])},
        uns={"spatial": {"slide": library}},
    )


def patches(adata):
    tvi.SpatialConvVAE.setup_anndata(adata, image_key="hires")
    return tvi.SpatialConvVAE(adata).patches_


def test_an_informative_image_improves_denoising_and_is_saved(stained, train_vae, tmp_path):
    def error(vae):
        shares = vae.get_normalized_expression(stained, library_size=1).to_numpy()
        return np.mean((shares - stained.layers["truth"] / stained.layers["truth"][0].sum()) ** 2)

    with_image = train_vae(stained, setup={"image_key": "hires"})
    assert error(with_image) < 0.9 * error(train_vae(stained))
    with_image.save(tmp_path)
    assert error(tvi.SpatialConvVAE.load(tmp_path)) == error(with_image)


@pytest.mark.parametrize(
    ("move", "message"),
    [
        (lambda xy: 2 * xy, "outside"),
        (lambda xy: xy / 50, "tiny part"),
        (lambda xy: xy - [300, 0], "glass"),
        (lambda xy: xy[:, ::-1] * 0.9, "glass"),
    ],
)
def test_a_misregistered_image_is_an_error(stained, move, message):
    stained.obsm["spatial"] = move(stained.obsm["spatial"])
    with pytest.raises(ValueError, match=f"not registered.*{message}"):
        patches(stained)


@pytest.mark.parametrize("unit", [1, 0.2125])
def test_an_image_comes_from_spatialdata_through_its_transformations(stained, unit):
    expected = patches(stained.copy())
    image = stained.uns.pop("spatial")["slide"]["images"]["hires"]
    swap_and_double = Affine([[0, 2, 0], [2, 0, 0], [0, 0, 1]], ("x", "y"), ("x", "y"))
    stained.obs["region"], stained.obs["id"] = "spots", range(2500)
    stained.obs["region"] = stained.obs["region"].astype("category")
    sdata = SpatialData(
        images={
            "hires": Image2DModel.parse(
                image.T, dims=("c", "y", "x"), transformations={"global": swap_and_double}
            )
        },
        shapes={"spots": ShapesModel.parse(stained.obsm["spatial"], geometry=0, radius=5)},
        tables={"table": TableModel.parse(stained, "spots", "region", "id")},
    )
    sdata["table"].obsm["spatial"] = unit * stained.obsm["spatial"]
    tvi.io.attach_image(sdata, "hires")
    np.testing.assert_allclose(patches(sdata["table"]), expected, atol=1e-3)


def test_a_mirrored_image_is_an_error(stained):
    images = stained.uns["spatial"]["slide"]["images"]
    images["hires"] = images["hires"][:570][::-1]
    with pytest.raises(ValueError, match="mirror image"):
        patches(stained)
