"""The files that the commands write."""

import re
import warnings
import zlib
from pathlib import Path
from urllib.parse import quote

import matplotlib.pyplot as plt
import pandas as pd
from mudata import MuData

from tissuevi.base import TissueModel
from tissuevi.data import Data, keys, write_data

# What follows the command's name in the names of its files.
_ENDINGS = [".h5ad", ".h5mu", ".csv", ".png", "_model/model.pt"]
_ENDINGS += ["_confidence.png", "_markers.csv", "_composition.csv", "_by_section"]
MAX_NAME_BYTES = 120


def earlier_output(
    out: Path, commands: list[str], overwrite: bool, inputs: list[Path]
) -> list[Path]:
    """What the `commands` have left in `out` before, or an error if that must not be replaced."""
    if out.exists() and not out.is_dir():
        raise ValueError(f"{out} is a file. Give a folder as --out.")
    sources = [source.resolve() for source in inputs]
    if any(source.suffix == ".zarr" and out.resolve().is_relative_to(source) for source in sources):
        raise ValueError(f"{out} lies inside an input. Choose another --out.")
    earlier = list(
        filter(Path.exists, (out / (name + end) for name in commands for end in _ENDINGS))
    )
    for path in earlier:
        if any(source.is_relative_to(path.resolve()) for source in sources):
            raise ValueError(f"The output would replace the input {path}. Choose another --out.")
        if not overwrite:
            raise ValueError(f"{path} exists. Pass --overwrite or choose another --out.")
    return earlier


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Without its index."""

    def as_text(names: pd.Series) -> pd.Series:
        # A spreadsheet would run a name that starts like a formula.
        return names.astype("string").str.replace(r"^([=+\-@\t\r])", r"'\1", regex=True)

    table = table.apply(lambda cells: cells if cells.dtype.kind in "fiu" else as_text(cells))
    table.to_csv(path, index=False, header=as_text(table.columns.to_series()).tolist())


def write_figure(path: Path) -> None:
    """The current figure."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|constrained_layout not applied")
        plt.savefig(path, dpi=150, bbox_inches="tight")
    plt.close()


def write_results(data: Data, model: TissueModel, stem: Path) -> None:
    """The annotated data, and the model."""
    write_data(data, stem.with_suffix(".h5mu" if isinstance(data, MuData) else ".h5ad"))
    model.save(f"{stem}_model")


def _file_name(section: str, taken: set[str]) -> str:
    """The name itself where every file system takes it, and unlike those `taken` in any case."""
    name = re.sub(r"[^\w .\-]", lambda match: quote(match[0], safe=""), section)
    if len(name.encode()) > MAX_NAME_BYTES or name.casefold() in taken:
        start = name.encode()[:MAX_NAME_BYTES].decode(errors="ignore")
        name = f"{start}-{zlib.crc32(section.encode()):08x}"
    taken.add(name.casefold())
    return f"{name}.csv"


def write_labels(obs: pd.DataFrame, sample_key: str | None, out: Path) -> None:
    """As Xenium Explorer imports them if the cells have its IDs, and else as Loupe does."""
    header, names = ["Barcode", keys.DOMAIN], obs.get(keys.BARCODE, obs.index)
    # Visium HD's cells have an ID too.
    if keys.CELL_ID in obs and not re.match(r"cellid_\d|s_\d+um_", str(next(iter(names)))):
        header, names = [keys.CELL_ID, "group"], obs[keys.CELL_ID]
    table = pd.DataFrame(dict(zip(header, (list(names), obs[keys.DOMAIN].array), strict=True)))
    if sample_key is not None:
        (out / "domains_by_section").mkdir()
        taken: set[str] = set()
        for section, rows in table.groupby(obs[sample_key].array, observed=True):
            write_csv(rows, out / "domains_by_section" / _file_name(str(section), taken))
        table[keys.SECTION] = obs[sample_key].array
    write_csv(table, out / "domains.csv")
