"""Write several files so that a failure leaves the earlier ones whole."""

import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import h5py
import pandas as pd
from anndata import AnnData, read_h5ad
from filelock import SoftFileLock
from mudata import MuData, read_h5mu


@contextmanager
def staged(folder: Path, clear: Callable[[], Iterable[Path]] = tuple) -> Iterator[Path]:
    """Yield a scratch folder whose content moves into `folder` once all has been written.

    `clear` is called just before that, while no other process writes there, and names what must go.
    """
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Inside or beside the target: a rename is atomic only within one file system.
    with TemporaryDirectory(prefix=".", dir=folder if folder.exists() else folder.parent) as name:
        yield Path(name)
        folder.mkdir(exist_ok=True)
        with SoftFileLock(folder / ".tissuevi.lock", timeout=60):
            for path in clear():
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            for path in sorted(filter(Path.is_file, Path(name).rglob("*"))):
                target = folder / path.relative_to(name)
                target.parent.mkdir(parents=True, exist_ok=True)
                path.replace(target)


def _tables(data: AnnData | MuData) -> Iterator[pd.DataFrame]:
    for part in (data, *getattr(data, "mod", {}).values()):
        raw = getattr(part, "raw", None)
        held = (part.obs, part.var, raw and raw.var, *part.obsm.values(), *part.varm.values())
        yield from (table for table in held if isinstance(table, pd.DataFrame))


def _writable(table: pd.DataFrame) -> Iterator[tuple[Any, str, pd.Series]]:
    """Each column that HDF5 cannot hold, with a name and values that it can."""
    for name, column in table.items():
        kinds = column.cat.categories if column.dtype == "category" else column
        is_mixed = kinds.dtype == object and pd.api.types.infer_dtype(kinds) != "string"
        new_name = "original_index" if name == "_index" else str(name).replace("/", "_")
        if is_mixed or new_name != name:
            text = column.astype(object).map(str, na_action="ignore") if is_mixed else column
            yield name, new_name, text.astype("category") if is_mixed else column


def write_data(data: AnnData | MuData, path: Path, **kwargs: object) -> None:
    """Write `.h5ad` or `.h5mu`. Columns of mixed types become text, and `_index` is renamed."""
    if data.isbacked:
        raise ValueError("The data is backed by its own file. Save the model without it.")
    if any(list(_writable(table)) for table in _tables(data)):
        data = data.copy()
        for table in _tables(data):
            for name, new_name, values in list(_writable(table)):
                del table[name]
                table[new_name] = values
    # HDF5 may take the process down with it if the disk fills.
    if not kwargs and shutil.disk_usage(path.parent).free < sys.getsizeof(data):
        raise OSError(f"The disk has no space left for {path.name}.")
    try:
        data.write(path, **kwargs)
    except (OSError, RuntimeError) as error:
        reason = re.search(r"error message = '(.*?)'", str(error))
        raise OSError(f"{path.name} cannot be written: {reason[1] if reason else error}") from error


def read_data(path: Path) -> AnnData | MuData:
    """Read `.h5ad` or `.h5mu`."""
    if not h5py.is_hdf5(path):
        raise ValueError(f"{path} is not a readable .h5ad or .h5mu file.")
    return read_h5mu(path) if path.suffix == ".h5mu" else read_h5ad(path)
