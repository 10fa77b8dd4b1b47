"""Write several files so that a failure leaves the earlier ones whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from anndata import AnnData, settings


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


def write_h5ad(adata: AnnData, path: Path, **kwargs: object) -> None:
    """Write `adata`, also if it came from a file that pandas 3 wrote."""
    with settings.override(allow_write_nullable_strings=True):
        adata.write_h5ad(path, **kwargs)
