"""Which columns are genes, and which gene is which."""

import re
from collections.abc import Iterable, Sequence
from itertools import product

import numpy as np
import pandas as pd

from tissuevi.data import keys

from ._checks import positions_of, preview

ExcludedGenes = str | Sequence[str] | None

_TYPE_COLUMN = r"(?i)feature[_ .]?types?"
_ANTIBODY_TYPE = r"(?i)antibod|^protein(?: expression)?$|^adt$"
_CONTROL_TYPE = r"(?i)control|codeword|blank|negative|crispr|multiplex"
_ANTIBODY_NAME = r"(?i)_TotalSeq|^ADT[-_]"
# As Xenium, CosMx and MERSCOPE name them.
_CONTROL_NAME = (
    r"(?i)^(?:NegControl|NegPrb|Negative[-_ ]?(?:Probe)?[-_ ]?\d|SystemControl|FalseCode"
    r"|Blank[-_ .]?\d|(?:Unassigned|Deprecated)Codeword|Intergenic_Region|antisense_)"
)
_ALIAS_COLUMN = (
    r"(?i)(?:gene|feature|ensembl|ensembl[_ .]gene)[_ .]?(?:ids?|names?|symbols?)"
    r"|ensembl|symbols?|gene"
)


def _columns(var: pd.DataFrame, pattern: str) -> list[pd.Index]:
    return [pd.Index(var[name].astype(str)) for name in var if re.fullmatch(pattern, str(name))]


def _is_kind(var: pd.DataFrame, by_type: str, by_name: str) -> np.ndarray:
    pairs = [(var.index.astype(str), by_name), *((t, by_type) for t in _columns(var, _TYPE_COLUMN))]
    found = [[bool(re.search(pattern, str(text))) for text in texts] for texts, pattern in pairs]
    return np.any(found, axis=0)


def is_antibody(var: pd.DataFrame) -> np.ndarray:
    """By the feature type, or else by the vendor's naming."""
    return _is_kind(var, _ANTIBODY_TYPE, _ANTIBODY_NAME)


def is_no_gene(var: pd.DataFrame) -> np.ndarray:
    """Controls, and antibodies unless there is nothing else."""
    is_control = _is_kind(var, _CONTROL_TYPE, _CONTROL_NAME)
    for is_left_out in (is_control | is_antibody(var), is_control):
        if not is_left_out.all():
            return is_left_out
    return np.zeros(len(var), dtype=bool)


def is_excluded(var: pd.DataFrame, excluded: ExcludedGenes, *, must_exist: bool) -> np.ndarray:
    """The columns that are no genes, and those that the user names or marks in a column."""
    if isinstance(excluded, str) and excluded in var:
        if not pd.api.types.is_bool_dtype(var[excluded]):
            raise ValueError(f"exclude_genes={excluded!r} must be a column of True and False.")
        return is_no_gene(var) | var[excluded].to_numpy(bool, na_value=False)
    names = [excluded] if isinstance(excluded, str) else [] if excluded is None else list(excluded)
    if must_exist:
        positions_of(names, var.index.unique(), "the data's genes or its var columns")
    return is_no_gene(var) | var.index.isin(names)


def gene_identifiers(var: pd.DataFrame) -> pd.Index:
    """A unique name for each gene: its own, followed by its ID where the name repeats."""
    names = var.index.astype(str)
    repeated = names.duplicated(keep=False)
    for column in keys.GENE_IDS:
        if repeated.any() and column in var:
            names = names.where(~repeated, names + "|" + var[column].astype(str).to_numpy())
            break
    if names.has_duplicates:
        raise ValueError(
            f"The gene names {preview(names[names.duplicated()].unique(), 3)} repeat, and no "
            f"var[{keys.GENE_IDS[0]!r}] tells them apart. Call adata.var_names_make_unique()."
        )
    return names


def gene_aliases(var: pd.DataFrame) -> list[list[str]]:
    """The other names of each gene, a list for each column of IDs or symbols."""
    return [list(map(str, column)) for column in _columns(var, _ALIAS_COLUMN)]


def _spellings(names: Iterable[str]) -> pd.Series:
    """The position of each name that is unique without its letter case and Ensembl version."""
    plain = pd.Index([re.sub(r"^(ENS[A-Z]*\d+)\.\d+$", r"\1", name.upper()) for name in names])
    is_clear = ~plain.duplicated(keep=False) & ~plain.isin(["", "NAN", "NONE", "<NA>"])
    return pd.Series(np.flatnonzero(is_clear), plain[is_clear])


def match_genes(
    genes: Sequence[str], aliases: Sequence[Sequence[str]], var: pd.DataFrame
) -> np.ndarray:
    """The row in `var` of each of the `genes`, or -1: by name, or else by any other name."""
    rows = gene_identifiers(var).get_indexer(genes)
    if (rows >= 0).sum() < min(len(rows), len(var)):
        offered = list(map(_spellings, [*gene_aliases(var), var.index.astype(str)]))
        for wanted, known in product(map(_spellings, [*aliases, genes]), offered):
            own, found = (each.to_numpy() for each in wanted.align(known, join="inner"))
            is_new = (rows[own] < 0) & ~np.isin(found, rows)
            rows[own[is_new]] = found[is_new]
    return rows


def naming_hint(first: Sequence[str], second: Sequence[str]) -> str:
    """What to do about two lists of genes that have little in common."""
    are_ids = {np.mean([name.startswith("ENS") for name in each]) > 0.5 for each in (first, second)}
    if len(are_ids) == 2:
        return (
            "One side names its genes by Ensembl ID, and the other by symbol. Add the other kind "
            "to var, as 'gene_ids' or 'gene_name'."
        )
    return "Name the genes alike, or use the genes that both have."
