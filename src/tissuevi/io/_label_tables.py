"""Labels as a table of spots, as Loupe Browser and Xenium Explorer read and write them."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from tissuevi.data import Groups, as_known, keys, preview, read_cells, write_csv


def _identifiers(obs: pd.DataFrame) -> list[pd.Index]:
    """The viewer's names of the spots, and then their other names."""
    columns = {
        name: pd.Index(obs[name].astype(str), name=name)
        for name in (keys.CELL_ID, keys.BARCODE)
        if name in obs
    }
    found = [*columns.values(), obs.index.astype(str).rename(None)]
    # Visium HD's cells have an ID too, but Loupe Browser knows them by their barcodes.
    is_visium = re.match(r"cellid_\d|s_\d+um_", columns.get(keys.BARCODE, found[-1])[0])
    return sorted(found, key=lambda names: bool(is_visium) and names.name == keys.CELL_ID)


def write_table(path: Path, obs: pd.DataFrame, sections: Groups, key: str) -> None:
    """For Xenium Explorer if the cells have its IDs, and else for Loupe Browser."""
    names = _identifiers(obs)[0]
    header = [keys.CELL_ID, "group"] if names.name == keys.CELL_ID else ["Barcode", key]
    table = pd.DataFrame(dict(zip(header, (names, obs[key].astype("string").array), strict=True)))
    if len(sections.names) > 1:
        table[keys.SECTION] = pd.Categorical.from_codes(sections.codes, pd.Index(sections.names))
    write_csv(table, path)


def read_table(path: Path, obs: pd.DataFrame, sections: Groups, known: pd.Index) -> np.ndarray:
    """Each spot's label, or NaN. The spots' column is the one that names most of them."""
    table, identifiers = read_cells(path), _identifiers(obs)
    pairs = [(column, names) for column in range(min(table.shape[1], 3)) for names in identifiers]
    # Labels that are numbers may name spots too, but only few different ones.
    column, spots = max(pairs, key=lambda pair: pair[1].isin(table.iloc[:, pair[0]]).sum())
    marked = table.iloc[:, column]
    if not (is_spot := marked.isin(spots)).any():
        raise ValueError(
            f"{path} labels none of the spots. It names {preview(table.iloc[1:, 0], 3)}, and the "
            f"data has {preview(identifiers[0], 3)}."
        )
    header = table.iloc[max(is_spot.to_numpy().argmax() - 1, 0)].str.lower()
    beside = column + 1 if column + 1 < table.shape[1] else column - 1
    if (table := table[is_spot & (table.iloc[:, beside] != "")]).empty:
        raise ValueError(
            f"{path} labels none of the spots: the column beside their names is empty."
        )
    labels = as_known(table.iloc[:, beside], known).set_axis(table.iloc[:, column])
    if len(named := header.index[header == keys.SECTION]) and sections.names != [""]:
        of_row = as_known(table[named[0]], pd.Index(sections.names))
        labels.index = pd.MultiIndex.from_arrays([labels.index, of_row])
        spots = pd.MultiIndex.from_arrays([spots, np.array(sections.names)[sections.codes]])
    labels = labels[~labels.to_frame(0).reset_index(allow_duplicates=True).duplicated().to_numpy()]
    if labels.index.has_duplicates or spots[spots.isin(labels.index)].has_duplicates:
        raise ValueError(
            f"The names in {path} do not tell one spot and label each. In a study, add a column "
            "'section', or name the file's section with section=."
        )
    return labels.reindex(spots).to_numpy(object)
