"""Write several files so that a failure leaves the earlier ones whole."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
from anndata import AnnData, read_h5ad, settings
from mudata import MuData, read_h5mu


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder whose files move into `folder` once all have been written."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Inside or beside the target: a rename is atomic only within one file system.
    with TemporaryDirectory(prefix=".", dir=folder if folder.exists() else folder.parent) as name:
        yield Path(name)
        for path in sorted(Path(name).rglob("*")):
            if path.is_file():
                target = folder / path.relative_to(name)
                target.parent.mkdir(parents=True, exist_ok=True)
                path.replace(target)


def write_data(data: AnnData | MuData, path: Path, **kwargs: object) -> None:
    """Write `.h5ad` or `.h5mu`, also if the data came from a file that pandas 3 wrote."""
    if data.isbacked:
        raise ValueError("The data is backed by its own file. Save the model without it.")
    with settings.override(allow_write_nullable_strings=True), quiet_mudata():
        data.write(path, **kwargs)


def read_data(path: Path) -> AnnData | MuData:
    """Read `.h5ad` or `.h5mu`."""
    if not h5py.is_hdf5(path):
        raise ValueError(f"{path} is not a readable .h5ad or .h5mu file.")
    with quiet_mudata():
        return read_h5mu(path) if path.suffix == ".h5mu" else read_h5ad(path)


@contextmanager
def quiet_mudata() -> Iterator[None]:
    """Hide mudata 0.3's notice of a coming default, which concerns none of our calls."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=FutureWarning, module="mudata")
        yield
