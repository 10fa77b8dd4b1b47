"""SpatialConvVAE's methods that score, group and explain the genes' patterns."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from scipy import sparse, stats

from tissuevi import _constants as keys
from tissuevi._checks import check_count, positions_of
from tissuevi._inputs import Data, gene_identifiers
from tissuevi.base import TissueModel, seeded

from . import _patterns as patterns
from ._gene_modules import cluster_genes
from ._module import SpatialConvVAEModule
from ._presets import Recipe
from ._significance import FDR, spatial_pvalues
from ._spots import Spots


class PatternModel(TissueModel):
    """Reads genes as images on the model's spots, and asks a trained module about them."""

    module: SpatialConvVAEModule
    recipe_: Recipe
    spots_: Spots
    modules_: dict[str, list[str]] | None

    def _counts(self, adata: Data | None) -> tuple[sparse.csr_array, Spots]:
        """Genes × pixels, and the model's spots in the order of `adata`."""
        tissue = self._tissue(adata)
        spots = self.spots_.matched(self._data(adata).obs_names, tissue.coordinates)
        return self._cached(tissue, lambda tissue: spots.grid.pool(tissue.modalities[0])), spots

    def _var(self, adata: Data | None) -> pd.DataFrame:
        return self._modalities(adata)[0].var

    def _trained_counts(self, adata: Data | None) -> tuple[sparse.csr_array, Spots]:
        self._require_trained()
        return self._counts(adata)

    def _gene_positions(self, adata: Data | None, genes: str | Sequence[str]) -> np.ndarray:
        return positions_of(genes, gene_identifiers(self._var(adata)), "the data's genes")

    def _significance(self, counts: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
        pvalues = spatial_pvalues(counts, self.spots_.pixel_sizes, self.spots_.grid.lattice)
        return pvalues, stats.false_discovery_control(pvalues)

    def get_spatial_genes(self, adata: Data | None = None) -> pd.DataFrame:
        """Score and test each gene for a spatial pattern.

        Returns
        -------
        A table on `var_names`. Rank by `score`, an effect size: about the standard deviation of
        the gene's denoised log fold change. `pval` comes from a test on the raw counts, and
        `qval` is its Benjamini–Hochberg false discovery rate.
        """
        counts, spots = self._trained_counts(adata)
        scores = patterns.spatial_scores(self.module, counts, spots.grid.lattice)
        pvalues, qvalues = self._significance(counts)
        columns = {"score": scores, "pval": pvalues, "qval": qvalues}
        return pd.DataFrame(columns, index=self._var(adata).index)

    def find_modules(
        self, n_modules: int | None = None, *, gene_list: Sequence[str] | None = None
    ) -> pd.Series:
        """Group the registered genes by their latents, and keep the groups for the module scores.

        Parameters
        ----------
        n_modules
            By default one for each distinct pattern: no two correlate at 0.7 or more.
        gene_list
            The genes to group; the others get no module. By default those with `qval` ≤ 0.05.

        Returns
        -------
        A categorical Series on `var_names`. Modules are numbered from `"0"`, largest first.
        """
        if n_modules is not None:
            check_count("n_modules", n_modules)
        counts, spots = self._trained_counts(None)
        genes = gene_identifiers(self._var(None))
        if gene_list is None:
            patterned = np.flatnonzero(self._significance(counts)[1] <= FDR)
        else:
            patterned = np.unique(self._gene_positions(None, gene_list))
        patterned = patterned[genes[patterned].argsort()]
        if (n_modules or 0) > len(patterned):
            raise ValueError(
                f"n_modules={n_modules}, but only {len(patterned)} genes have a pattern. Ask for "
                "fewer modules, or name the genes to group with gene_list=."
            )
        codes = np.full(len(genes), -1)
        if len(patterned):
            directions = patterns.directions(self.module, counts[patterned], spots.grid.lattice)
            codes[patterned] = cluster_genes(directions, n_modules, self.seed_)
        self.modules_ = {
            str(number): genes[codes == number].tolist() for number in range(codes.max() + 1)
        }
        labels = pd.Categorical.from_codes(codes, pd.Index(self.modules_.keys(), dtype=str))
        return pd.Series(labels, index=self._var(None).index, name=keys.MODULE)

    def get_module_scores(self, adata: Data | None = None) -> pd.DataFrame:
        """Spots × modules: log2 of the denoised fold change, averaged over a module's genes.

        Of a module with more than 200 genes, 200 of all abundances stand for the rest.
        """
        if self.modules_ is None:
            raise RuntimeError("The model has no modules yet. Call find_modules() first.")
        counts, spots = self._trained_counts(adata)
        folds = np.empty((counts.shape[1], len(self.modules_)), np.float32)
        for number, genes in enumerate(self.modules_.values()):
            members = counts[self._gene_positions(adata, genes)]
            folds[:, number] = patterns.mean_fold(self.module, members)
        return spots.table(np.log2(folds), list(self.modules_))

    def get_similar_genes(
        self, gene: str, n_genes: int = 10, adata: Data | None = None
    ) -> pd.Series:
        """The genes with a significant pattern most like that of `gene`.

        Returns
        -------
        The correlation of the measured maps, each pixel summed with those around it. It is what a
        second measurement would show, so it is low for rare genes.
        """
        check_count("n_genes", n_genes)
        counts, spots = self._trained_counts(adata)
        (query,) = self._gene_positions(adata, gene)
        correlations = patterns.map_correlations(self.module, counts, spots.grid.lattice, query)
        similarity = pd.Series(correlations, self._var(adata).index)
        is_candidate = self._significance(counts)[1] <= FDR
        is_candidate[query] = False
        return similarity[is_candidate].nlargest(n_genes).rename("correlation")

    def get_saliency(
        self, latent_dim: int | None = None, gene: str | None = None, adata: Data | None = None
    ) -> pd.Series:
        """Per spot: how much the latent moves when a share of a gene's counts is added there.

        Parameters
        ----------
        latent_dim
            One dimension of the latent; by default its length.
        gene
            One gene; by default the mean over the 256 most abundant ones.
        adata
            See `get_latent_representation`.
        """
        if latent_dim is not None:
            check_count("latent_dim", latent_dim, minimum=0, maximum=self.recipe_.n_latent - 1)
        counts, spots = self._trained_counts(adata)
        counts = counts if gene is None else counts[self._gene_positions(adata, gene)]
        values = patterns.saliency(self.module, counts, latent_dim)
        return spots.table(values[:, None], ["saliency"])["saliency"]

    def get_latent_traversal(
        self, latent_dim: int, values: Sequence[float] = (-4, -2, 0, 2, 4)
    ) -> pd.DataFrame:
        """Spots × `values`: the decoded fold changes as one latent moves and the rest stay 0."""
        self._require_trained()
        check_count("latent_dim", latent_dim, minimum=0, maximum=self.recipe_.n_latent - 1)
        latent = torch.zeros(len(values), self.recipe_.n_latent)
        latent[:, latent_dim] = torch.tensor(values)
        return self.spots_.table(patterns.decoded_folds(self.module, latent), list(values))

    def sample_prior(self, n_samples: int = 10, *, seed: int | None = None) -> pd.DataFrame:
        """Spots × samples: the fold changes of imaginary genes, drawn from the prior."""
        self._require_trained()
        check_count("n_samples", n_samples)
        with seeded(self.seed_ if seed is None else seed):
            latent = self.module.prior.sample(n_samples, self.recipe_.n_latent)
        return self.spots_.table(
            patterns.decoded_folds(self.module, latent), list(range(n_samples))
        )
