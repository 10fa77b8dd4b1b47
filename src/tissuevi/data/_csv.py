"""Small tables of text that pass through viewers and spreadsheets."""

from io import StringIO
from os import PathLike
from pathlib import Path
from unicodedata import normalize

import pandas as pd
from charset_normalizer import from_path

_LIKE_A_FORMULA = r"[=+\-@\t\r]"


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Without its index."""

    def as_text(names: pd.Series) -> pd.Series:
        # A spreadsheet would run a name that starts like a formula.
        return names.astype("string").str.replace(f"^({_LIKE_A_FORMULA})", r"'\1", regex=True)

    table = table.apply(lambda cells: cells if cells.dtype.kind in "fiu" else as_text(cells))
    table.to_csv(path, index=False, header=as_text(table.columns.to_series()).tolist())


def read_cells(path: Path) -> pd.DataFrame:
    """Every cell as text, the header too. Columns and rows that hold nothing are left out."""
    text = str(
        from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best() or ""
    )
    lines = text[:20_000].splitlines() or [""]
    separator = max("\t;,", key=lambda mark: sum(mark in line for line in lines))
    widest = max(line.count(separator) for line in lines)
    table = pd.read_csv(
        StringIO(normalize("NFC", text).replace("\xa0", " ")),
        sep=separator,
        names=range(widest + 1),
        dtype=str,
        keep_default_na=False,
        skipinitialspace=True,
    )
    table = table.apply(
        lambda cells: cells.str.strip().str.replace(f"^'({_LIKE_A_FORMULA})", r"\1", regex=True)
    )
    table = table.loc[(table != "").any(axis=1), (table != "").any()]
    if table.shape[1] < 2:
        raise ValueError(f"{path} must be a table of text with at least two columns.")
    return table


def as_known(names: pd.Series, known: pd.Index) -> pd.Series:
    """Undo what a spreadsheet does to `known` names that look like numbers, as "3.0" to "3"."""

    def numbers(texts: pd.Index) -> pd.Index:
        return pd.to_numeric(texts.str.replace(",", "."), errors="coerce")

    known, unknown = known.astype(str), pd.Index(names.unique()).difference(known.astype(str))
    by_number = pd.Series(known, numbers(known))
    by_number = by_number[by_number.index.notna() & ~by_number.index.duplicated(keep=False)]
    return names.replace(by_number.reindex(numbers(unknown)).set_axis(unknown).dropna().to_dict())


def read_names(path: str | PathLike[str], domains: pd.Index) -> dict[str, str]:
    """New names of `domains`, from the last two columns of a table under its header."""
    table = read_cells(Path(path).expanduser())
    table = table[(table.iloc[:, -2:] != "").all(axis=1)]
    old, new = as_known(table.iloc[:, -2], domains), table.iloc[:, -1]
    is_header = (old.str.lower() == "domain") & ~old.isin(domains)
    return dict(zip(old[~is_header], new[~is_header], strict=True))
