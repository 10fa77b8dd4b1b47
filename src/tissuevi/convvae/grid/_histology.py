"""Cut the H&E image into one small patch per pixel of the grid."""

import numpy as np
from anndata import AnnData
from scipy import ndimage
from scipy.spatial import KDTree

from tissuevi.data import Tissue, members, read_image

from ._grid import Grid

PATCH_SIDE = 7
# More spots than this on bare glass, and the image is not the one these coordinates belong to.
MAX_SHARE_ON_GLASS = 0.1


def _check_registration(image: np.ndarray, centres: np.ndarray, image_key: str) -> None:
    problem = None
    if (outside := ((centres < 0) | (centres > np.array(image.shape[:2]) - 1)).any(axis=1)).any():
        problem = f"{outside.mean():.1%} of the spots lie outside it"
    elif np.ptp(centres, axis=0).max() < 0.05 * max(image.shape):
        problem = "all spots fall into a tiny part of it"
    else:
        # Stain colours the tissue; glass and the printed frame around it are grey.
        stain = ndimage.uniform_filter(np.ptp(image, axis=2), 3)
        spots = tuple(np.rint(centres).astype(int).T)
        glass, tissue = np.quantile(stain, 0.1), np.quantile(stain[spots], 0.9)
        is_glass = stain <= glass + 0.1 * (tissue - glass)
        share = is_glass[spots].mean()
        mirrored = min(np.flip(is_glass, axes)[spots].mean() for axes in (0, 1, (0, 1)))
        if share > MAX_SHARE_ON_GLASS:
            problem = f"{share:.0%} of the spots lie on unstained glass"
        elif share > 0.02 + 3 * mirrored:
            problem = "its mirror image fits them far better"
    if problem:
        raise ValueError(
            f"The image {image_key!r} is not registered to the spots: {problem}. Check the scale "
            "factor, and that the coordinates are full-resolution pixels in the order x, y."
        )


def image_patches(adata: AnnData, tissue: Tissue, grid: Grid, image_key: str) -> np.ndarray:
    """Pixels × 3 × 7 × 7: the standardised image within each pixel of the grid."""
    n_spots = np.bincount(grid.pixel_of_spot)
    sums = [np.bincount(grid.pixel_of_spot, axis) for axis in tissue.coordinates.T[::-1]]
    positions = np.column_stack(sums) / n_spots[:, None]
    patches = np.empty((len(n_spots), 3, PATCH_SIDE, PATCH_SIDE), np.float32)

    for sample, spots in enumerate(members(tissue.sections.codes)):
        image, scale = read_image(adata, spots, tissue.sections.names[sample], image_key)
        image = image.astype(np.float32)
        if image.ndim != 3 or image.shape[2] not in (3, 4):
            raise ValueError(f"The image {image_key!r} has shape {image.shape}; it must be RGB.")
        pixels = grid.lattice.positions[:, 0] == sample
        centres = positions[pixels] * scale
        _check_registration(image[..., :3], centres, image_key)

        step = np.median(KDTree(centres).query(centres, [2])[0]) / PATCH_SIDE
        offsets = step * (np.indices((PATCH_SIDE, PATCH_SIDE)) - PATCH_SIDE // 2)
        probes = centres.T[:, :, None, None] + offsets[:, None]
        for channel in range(3):
            smooth = ndimage.gaussian_filter(image[..., channel], step / 2)
            sampled = ndimage.map_coordinates(smooth, probes, order=1, mode="nearest")
            patches[pixels, channel] = (sampled - sampled.mean()) / (sampled.std() + 1e-6)
    return patches
