"""The measured values, read a block of spots at a time from memory or from a backed file."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self, get_args

import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.abc import CSCDataset, CSRDataset
from scipy import sparse

from ._checks import check_choice, check_key
from ._genes import gene_identifiers, is_no_gene, match_genes
from ._threads import in_threads

DataType = Literal["counts", "intensities", "normalized"]

# Blocks this small reuse their memory, and keep the threads evenly busy.
BLOCK_ENTRIES = 500_000
_SCRAMBLER = np.uint64(0x9E3779B97F4A7C15)


def as_csr(matrix: Any, *, copy: bool = True) -> sparse.csr_array:
    """In float32 with sorted entries, none of them repeated or zero."""
    if hasattr(matrix, "dask"):
        matrix = matrix.compute(scheduler="synchronous")
    if not sparse.issparse(matrix):
        matrix = np.asarray(matrix, dtype=np.float32)
    csr = sparse.csr_array(matrix, copy=copy)
    csr.data = csr.data.astype(np.float32, copy=False)
    if not csr.has_sorted_indices:
        csr = csr.tocsc().tocsr()  # The quickest sort.
    csr.sum_duplicates()
    csr.eliminate_zeros()
    return csr


def value_problem(values: np.ndarray, data_type: DataType) -> str | None:
    """What keeps `values` from being of `data_type`, if anything."""
    if not np.isfinite(values).all():
        return "NaN or infinite values"
    if data_type != "normalized" and (values < 0).any():
        return "negative values, as scaled data does"
    if data_type == "counts" and (values != np.rint(values)).any():
        return "non-integer values, as normalised data does"
    return None


def membership(groups: np.ndarray, n_groups: int | None = None) -> sparse.csr_array:
    """Groups × items: the matrix that sums the items of each group."""
    shape = (groups.max() + 1 if n_groups is None else n_groups, len(groups))
    entries = np.ones(len(groups), np.float32), groups.astype(np.int32)
    return sparse.csc_array((*entries, np.arange(len(groups) + 1, dtype=np.int32)), shape).tocsr()


def split_counts(
    counts: sparse.csr_array, share: float, rng: np.random.Generator
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Hold out each molecule with probability `share`. Poisson counts give independent parts."""
    drawn = (rng.random(counts.nnz, np.float32) < share).astype(np.float32)
    # Most counts are one, and need no binomial.
    several = counts.data > 1
    drawn[several] = rng.binomial(counts.data[several].astype(np.int32), share)

    def holding(values: np.ndarray) -> sparse.csr_array:
        part = sparse.csr_array((values, counts.indices.copy(), counts.indptr.copy()), counts.shape)
        part.eliminate_zeros()
        return part

    # The held-out part shrinks as its zeros go, so making it first lowers the peak memory.
    rest, held_out = counts.data - drawn, holding(drawn)
    del drawn
    return holding(rest), held_out


@dataclass(eq=False)
class Expression:
    """Spots × genes. Whatever is read is checked against `data_type`, and the whole never copied.

    It lies in the `layer` of `source`, which messages call `where`. Columns that are
    `left_out` read as zero.
    """

    matrix: Any
    var: pd.DataFrame
    data_type: DataType
    source: AnnData = field(repr=False)
    layer: str | None
    where: str
    left_out: np.ndarray
    is_one_hot: bool = False  # then a type that is absent has the last column, which is empty
    _matches: dict[int, tuple] = field(default_factory=dict, repr=False)
    _digests: dict[int, np.ndarray] = field(default_factory=dict, repr=False, init=False)

    @property
    def shape(self) -> tuple[int, int]:
        """Spots and genes."""
        return self.matrix.shape

    @property
    def _is_in_memory(self) -> bool:
        return sparse.issparse(self.matrix) or isinstance(self.matrix, _GroupSums)

    def _checked(self, block: Any) -> sparse.csr_array:
        if isinstance(self.matrix, _GroupSums):
            return block
        # Rows taken from a sparse matrix are a copy already.
        values = as_csr(block, copy=not sparse.issparse(self.matrix))
        if self.left_out.any():
            values.data[self.left_out[values.indices]] = 0
            values.eliminate_zeros()
        if (problem := value_problem(values.data, self.data_type)) is None:
            return values
        if value_problem(values.data, "normalized"):
            raise ValueError(
                f"{self.where} holds {problem}. Remove those spots or genes, or fill them in. If "
                "they come from joining sections, keep the genes that all have with join='inner'."
            )
        if "non-integer" in problem:
            problem += ". If a correction or a segmenter made counts fractional, round them"
        raise ValueError(
            f"{self.where} should hold {self.data_type} but has {problem}. "
            f"{_counts_elsewhere(self.source)}. GAAEST also takes data_type='normalized' or "
            "'intensities'."
        )

    def match(self, genes: list[str], aliases: list[list[str]]) -> np.ndarray:
        """The column of each of the `genes`, or -1."""
        if id(genes) not in self._matches:
            self._matches[id(genes)] = genes, match_genes(genes, aliases, self.var)
        columns = self._matches[id(genes)][1]
        return columns % self.shape[1] if self.is_one_hot else columns

    def _slices(self) -> list[slice]:
        n_spots, n_genes = self.shape
        n_entries = self.matrix.nnz if self._is_in_memory else n_spots * n_genes // 4
        if isinstance(self.matrix, CSRDataset):
            n_entries = self.matrix.group["data"].shape[0]
        size = max(BLOCK_ENTRIES * n_spots // max(n_entries, 1), 1)
        return [slice(start, min(start + size, n_spots)) for start in range(0, n_spots, size)]

    def by_block[Result](self, work: Callable[[slice, sparse.csr_array], Result]) -> list[Result]:
        """`work` on each run of spots and their values."""
        return in_threads(lambda run: work(run, self._checked(self.matrix[run])), self._slices())

    def rows(self, spots: np.ndarray) -> sparse.csr_array:
        """The values of the ascending `spots`."""
        if self._is_in_memory:
            return self._checked(self.matrix[spots])
        # Files are quick to read only in runs.
        parts = []
        for run in self._slices():
            if len(wanted := spots[slice(*np.searchsorted(spots, [run.start, run.stop]))]):
                parts.append(
                    self._checked(self.matrix[wanted[0] : wanted[-1] + 1][wanted - wanted[0]])
                )
        return sparse.vstack(parts, format="csr")

    def columns(self, genes: np.ndarray) -> sparse.csr_array:
        """The values of some genes at all spots."""
        return sparse.vstack(self.by_block(lambda _, values: values[:, genes]), format="csr")

    def grouped(self, groups: np.ndarray) -> Self:
        """With a row for each group of spots, which `groups` numbers, that holds their sums."""

        def partial_sums(spots: slice, values: sparse.csr_array) -> tuple:
            present, local = np.unique(groups[spots], return_inverse=True)
            return present, membership(local) @ values

        if self._is_in_memory:
            return replace(self, matrix=_GroupSums(self, membership(groups)))
        # Files are quick to read only in runs, which cut through the groups.
        present, sums = zip(*self.by_block(partial_sums), strict=True)
        whole = membership(np.concatenate(present)) @ sparse.vstack(sums, format="csr")
        return replace(self, matrix=as_csr(whole, copy=False))

    def summed(self, groups: np.ndarray) -> sparse.csr_array:
        """Groups × genes, where `groups` numbers the group of each spot."""
        return sparse.vstack(self.grouped(groups).by_block(lambda _, sums: sums), format="csr")

    def spots_holding(self, n_entries: int) -> int:
        """About how many spots have `n_entries` values other than zero between them."""
        probes = self.rows(np.arange(0, self.shape[0], -(-self.shape[0] // 200)))
        return n_entries * probes.shape[0] // max(probes.nnz, 1)

    @cached_property
    def totals(self) -> np.ndarray:
        """Each spot's sum over all genes."""
        return np.concatenate(self.by_block(lambda _, values: values @ np.ones(values.shape[1])))

    @cached_property
    def holds_types(self) -> bool:
        """Whether each spot has a single 1, as cell types have. A section may then lack any."""
        probes = self.rows(np.arange(min(self.shape[0], 500)))
        return self.is_one_hot or (np.diff(probes.indptr).max() == 1 and (probes.data == 1).all())

    def digests(self, columns: np.ndarray) -> np.ndarray:
        """A number for each spot that tells its values in these `columns`; -1 is left out."""
        if (known := self._digests.get(name := checksum(columns))) is not None:
            return known
        keys = np.zeros(self.shape[1] + 1, np.uint64)
        keys[columns] = np.arange(1, len(columns) + 1, dtype=np.uint64) ** 3 * _SCRAMBLER

        def digest(_: slice, values: sparse.csr_array) -> np.ndarray:
            bits = values.data.view(np.uint32).astype(np.uint64) | 1
            return sparse.csr_array((bits, values.indices, values.indptr), values.shape) @ keys[:-1]

        return self._digests.setdefault(name, np.concatenate(self.by_block(digest)))

    def check(self) -> None:
        """Refuse bad values now, not when they are first needed."""
        if not self.totals.any() and not any(self.by_block(lambda _, values: values.nnz)):
            raise ValueError(f"{self.where} holds only zeros. Pass the measured values.")

    def fingerprint(self) -> tuple:
        """Differs if the values or the genes' names have changed."""
        if sparse.issparse(self.matrix):
            content = checksum(self.matrix.data, self.matrix.indices, self.matrix.indptr)
        elif hasattr(self.matrix, "dask"):
            content = self.matrix.name
        elif self.source.isbacked and not isinstance(self.matrix, np.ndarray):
            content = Path(self.source.filename).stat().st_mtime_ns
        else:
            content = checksum(*(self.matrix[spots] for spots in self._slices()))
        return content, self.shape, checksum(self.left_out), tuple(gene_identifiers(self.var))


@dataclass
class _GroupSums:
    """A matrix whose rows are summed when they are read, so that it takes no memory."""

    spots: Expression
    summing: sparse.csr_array

    @property
    def shape(self) -> tuple[int, int]:
        return self.summing.shape[0], self.spots.shape[1]

    @property
    def nnz(self) -> int:
        """At most."""
        return self.spots.matrix.nnz

    def __getitem__(self, groups: slice | np.ndarray) -> sparse.csr_array:
        own = self.summing[groups]
        values = self.spots.rows(own.indices)
        # Stored by column, the entries of a group lie side by side.
        parts = values.data, values.indices, values.indptr[own.indptr]
        sums = sparse.csr_array(parts, (own.shape[0], self.shape[1])).tocsc()
        sums.sum_duplicates()
        sums.eliminate_zeros()
        return sums.tocsr()


def checksum(*arrays: np.ndarray) -> int:
    """A quick digest of the arrays' contents."""
    digest = 0
    for array in arrays:
        digest = zlib.crc32(np.ascontiguousarray(array).data, digest)
    return digest


def _counts_elsewhere(adata: AnnData) -> str:
    def look_like_counts(matrix: Any) -> bool:
        values = as_csr(matrix.tocsr()[:1000] if sparse.issparse(matrix) else matrix[:1000])
        return values.nnz > 0 and value_problem(values.data, "counts") is None

    for name, matrix in adata.layers.items():
        if name is not None and look_like_counts(matrix):
            return f"adata.layers[{name!r}] looks like counts: pass layer={name!r}"
    if adata.raw is not None and look_like_counts(adata.raw.X):
        return "adata.raw looks like counts: pass adata.raw.to_adata()"
    return "Name a layer of raw counts with layer="


def read_expression(
    adata: AnnData,
    layer: str | None,
    data_type: DataType = "counts",
    name: str = "adata",
    left_out: np.ndarray | None = None,
) -> Expression:
    """`X` or a layer of the AnnData that messages call `name`. By default it has only its genes."""
    check_choice("data_type", data_type, get_args(DataType))
    if layer is not None:
        check_key("layer", layer, adata.layers, f"{name}.layers")
    matrix = adata.X if layer is None else adata.layers[layer]
    if matrix is None:
        raise ValueError(f"{name}.X is empty. {_counts_elsewhere(adata)}.")
    if isinstance(matrix, CSCDataset):
        raise ValueError(
            "This backed file is stored by column, so it cannot be read in blocks of spots. Load "
            "it with adata.to_memory(), or save it again with adata.X = adata.X.tocsr()."
        )
    if sparse.issparse(matrix):
        matrix = matrix.tocsr()
    where = f"{name}.X" if layer is None else f"{name}.layers[{layer!r}]"
    left_out = is_no_gene(adata.var) if left_out is None else left_out
    return Expression(matrix, adata.var, data_type, adata, layer, where, left_out)


def read_cell_types(adata: AnnData, key: str) -> Expression:
    """A column for each type in `obs[key]`. A cell without one has zeros."""
    check_key("cell_type_key", key, adata.obs, "adata.obs")
    codes, names = pd.factorize(adata.obs[key])
    if not 2 <= len(names) <= adata.n_obs // 2:
        raise ValueError(
            f"adata.obs[{key!r}] has {len(names)} values, so it is no column of cell types."
        )
    cells, shape = np.flatnonzero(codes >= 0), (adata.n_obs, len(names) + 1)
    matrix = sparse.csr_array((np.ones(len(cells), np.float32), (cells, codes[cells])), shape)
    var, where = pd.DataFrame(index=[*map(str, names), "(absent)"]), f"adata.obs[{key!r}]"
    return Expression(matrix, var, "normalized", adata, None, where, np.zeros(shape[1], bool), True)
