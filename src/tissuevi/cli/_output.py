"""The files that the commands write."""

import re
import warnings
import zlib
from copy import copy
from pathlib import Path
from urllib.parse import quote

import h5py
import matplotlib.pyplot as plt
import pandas as pd
from anndata import AnnData, read_h5ad
from mudata import MuData

from tissuevi import io
from tissuevi.base import TissueModel
from tissuevi.data import Data, keys, run_setting, spot_table, write_data

# What follows the command's name in the names of its files.
_ENDINGS = [".h5ad", ".h5mu", ".csv", ".png", ".geojson", "_model/model.pt"]
_ENDINGS += ["_confidence.png", "_markers.csv", "_composition.csv", "_by_section", "_report.html"]
REPORT = "report.html"
# The names under which each command leaves its results in the data.
_RESULTS = {"domains": keys.DOMAIN, "genes": f"{keys.SPATIAL}_(module|params)"}
MAX_NAME_BYTES = 120


def _other(command: str) -> str:
    return "genes" if command == "domains" else "domains"


def _has_results(out: Path, command: str) -> bool:
    return (out / f"{command}_model" / "model.pt").exists()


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
    # The other command's report is joined with this one's, or left alone.
    if (out / REPORT).exists() and all(
        _other(name) in commands or not _has_results(out, _other(name)) for name in commands
    ):
        earlier.append(out / REPORT)
    for path in earlier:
        if any(source.is_relative_to(path.resolve()) for source in sources):
            raise ValueError(f"The output would replace the input {path}. Choose another --out.")
        if not overwrite:
            raise ValueError(f"{path} exists. Pass --overwrite or choose another --out.")
    return earlier


def write_figure(path: Path) -> None:
    """The current figure."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|constrained_layout not applied")
        plt.savefig(path, dpi=150, bbox_inches="tight")
    plt.close()


def write_results(data: Data, model: TissueModel, stem: Path) -> None:
    """The annotated data, and the model."""
    path = stem.with_suffix(".h5mu" if isinstance(data, MuData) else ".h5ad")
    if data.isbacked:
        slots = ("obs", "var", "uns", "obsm", "varm", "obsp", "varp", "layers")
        parts = {
            name: copy(getattr(data, name)) if name in slots[:2] else dict(getattr(data, name))
            for name in slots
        }
        parts["layers"].pop(None, None)
        write_data(AnnData(**parts), path)
        # The counts go from file to file.
        with h5py.File(data.filename) as source, h5py.File(path, "a") as target:
            for name in source.keys() & {"X", "raw"}:
                target.pop(name, None)
                source.copy(name, target)
    else:
        write_data(data, path)
    model.save(f"{stem}_model")


def _file_name(section: str, taken: set[str]) -> str:
    """The name itself where every file system takes it, and unlike those `taken` in any case."""
    name = re.sub(r"[^\w .\-]", lambda match: quote(match[0], safe=""), section)
    if len(name.encode()) > MAX_NAME_BYTES or name.casefold() in taken:
        start = name.encode()[:MAX_NAME_BYTES].decode(errors="ignore")
        name = f"{start}-{zlib.crc32(section.encode()):08x}"
    taken.add(name.casefold())
    return f"{name}.csv"


def write_labels(data: Data, out: Path) -> None:
    """For the viewers: a table and, of a study, one for each section."""
    io.write_labels(data, out / "domains.csv")
    table = spot_table(data)
    if (sample_key := run_setting(table, keys.DOMAIN, "sample_key")) is None:
        return
    taken: set[str] = set()
    whole = pd.read_csv(out / "domains.csv", dtype=str, keep_default_na=False).iloc[:, :2]
    (out / "domains_by_section").mkdir()
    for section, rows in whole.groupby(table.obs[sample_key].array, observed=True):
        rows.to_csv(out / "domains_by_section" / _file_name(str(section), taken), index=False)


def _with_results_of(data: Data, path: Path) -> bool:
    """Give `data` the other command's results in `path`, if those are of the same spots."""
    other = read_h5ad(path, backed="r")
    try:
        if not (
            isinstance(data, AnnData)
            and other.obs_names.equals(data.obs_names)
            and other.var_names.equals(data.var_names)
        ):
            return False
        for slot in ("obs", "obsm", "uns"):
            ours, theirs = getattr(data, slot), getattr(other, slot)
            for name in filter(re.compile(_RESULTS[path.stem]).match, theirs):
                ours[name] = theirs[name]
        return True
    finally:
        other.file.close()


def write_report(data: Data, command: str, scratch: Path, out: Path, title: str) -> None:
    """`report.html`, with what the other command has left in `out` if that is of the same spots.

    A report of other spots stays, and this one is named after its command.
    """
    other, name = _other(command), REPORT
    is_joined = (out / f"{other}.h5ad").exists() and _with_results_of(data, out / f"{other}.h5ad")
    if not is_joined and _has_results(out, other) and not (out / f"{other}_{REPORT}").exists():
        name = f"{command}_{REPORT}"
    io.write_report(data, scratch / name, title=title)
