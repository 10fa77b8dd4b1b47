"""From a tissue to the network's inputs: fitted on a sample, applied a block at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from tissuevi._inputs import Expression, Groups, Tissue, checksum, gene_identifiers, members
from tissuevi._sparse import ShiftedSparse
from tissuevi.pp._autocorrelation import measure_smoothing
from tissuevi.pp._batches import N_MATCHED_COMPONENTS, BatchCorrection, Matching
from tissuevi.pp._features import Components, Effects, FeatureMap, Logged
from tissuevi.pp._graph import among
from tissuevi.pp._pool_size import pool_size_for
from tissuevi.pp._shared_genes import shared_genes
from tissuevi.pp._tiling import Tiling

from ._layers import Features
from ._places import Places
from ._presets import POOLED, Recipe

# Genes and components are fitted on a sample, which is smaller where spots hold many genes.
MAX_FITTED_SPOTS = 32_000
MAX_FITTED_ENTRIES = 10_000_000
MIN_FITTED_SPOTS = 8000
# Small patches are many, so that a rare structure falls into several of them.
PATCH_SIZE = 64
# Pools are sized so that regions span several of them, but single cells make adjacent ones alike.
MIN_POOLED_SMOOTHING = 2
N_IDENTIFYING_SPOTS = 100


def _sample_of(
    spots: np.ndarray,
    expression: Expression,
    features: FeatureMap,
    places: Places,
    matching: Matching,
) -> tuple[Logged, sparse.csr_array]:
    """Patches of one batch, chosen without regard to the others, and the graph among them."""
    tissue = places.tissue
    tiling = Tiling(tissue.coordinates[spots], tissue.sections.codes[spots])
    spots = spots[tiling.sample(matching.max_spots, matching.patch_size)]
    logged = features.logged(expression.rows(spots), features.locate(expression.var))
    return logged, among(places.graph, spots)


def _parts(tissue: Tissue) -> list[np.ndarray]:
    """The spots of each section, or of each batch within it."""
    batches = tissue.batches or tissue.sections
    return members(batches.codes * len(tissue.sections.names) + tissue.sections.codes)


@dataclass
class Modality:
    """The fitted preprocessing of one modality. Its inputs are multiplied by `weight`.

    Without `batches`, other sections are taken as they come.
    """

    features: FeatureMap
    batches: BatchCorrection | None
    components: Components | None
    weight: float = 1.0

    @classmethod
    def fit(
        cls, expression: Expression, places: Places, spots: np.ndarray, recipe: Recipe
    ) -> tuple[Self, Tensor | None]:
        """Fit to the sample `spots`. Also gives their scores, if the recipe takes components."""
        tissue, values = places.tissue, expression.rows(spots)
        is_shared, graph = shared_genes(expression, tissue), among(places.graph, spots)
        groups = None if tissue.batches is None else tissue.batches.codes[spots]
        features = FeatureMap.fit(
            values if is_shared.all() else values[:, is_shared],
            gene_identifiers(expression.var)[is_shared],
            expression.data_type,
            graph,
            groups,
            n_top_genes=recipe.n_top_genes,
            selection=recipe.gene_selection,
            target_sum=recipe.target_sum,
            scaling=recipe.gene_scaling,
        )
        logged = features.logged(values, features.locate(expression.var))
        matching = Matching()
        centred = matching.centred(features, logged, groups)
        within = Components.fit(centred, recipe.n_components or N_MATCHED_COMPONENTS)
        batches = tissue.batches or Groups(np.zeros(tissue.n_spots, np.intp), [""])
        named = zip(batches.names, members(batches.codes), strict=True)
        each: Iterable = (
            (name, *_sample_of(own, expression, features, places, matching))
            for name, own in sorted(named, key=lambda batch: -len(batch[1]))
        )
        if len(batches.names) == 1:
            each = [(batches.names[0], logged, graph)]
        correction = BatchCorrection.fit(features, within, each, matching)
        fitted = cls(features, correction, None)
        for own in _parts(tissue):
            row = correction.names.index(batches.names[batches.codes[own[0]]])
            correction.sections[fitted._identity(own, expression, tissue)] = row
        if recipe.n_components is None:
            return fitted, None
        if len(batches.names) == 1:
            genes, fitted.components = centred, within
        else:
            effects, groups = fitted._effects(expression, places)
            genes = features.standardize(logged, effects, groups[spots])
            fitted.components = Components.fit(genes, recipe.n_components)
        return fitted, fitted.components.transform(genes)

    @property
    def n_inputs(self) -> int:
        """The number of components or, without them, of genes."""
        return len(self.features.selected if self.components is None else self.components.unit)

    def _identity(self, spots: np.ndarray, expression: Expression, tissue: Tissue) -> int:
        """A checksum of a section's size and leftmost spots, whatever their names and order."""
        x = tissue.coordinates[spots, 0]
        left = spots[x <= np.quantile(x, min(N_IDENTIFYING_SPOTS / len(x), 1), method="lower")]
        counts = self.counts(expression, left).numpy()[np.lexsort(tissue.coordinates[left].T)]
        return checksum(counts, np.array(len(spots)))

    def _effects(self, expression: Expression, places: Places) -> tuple[Effects | None, np.ndarray]:
        """The stored effect of each known batch, an estimate for each new section, and whose."""
        tissue, groups = places.tissue, np.zeros(places.tissue.n_spots, np.intp)
        if self.batches is None:
            return None, groups
        found: list[Effects] = []
        for spots in _parts(tissue):
            groups[spots] = len(found)
            name = tissue.batches and tissue.batches.names[tissue.batches.codes[spots[0]]]
            if name in self.batches.names:
                found.append(self.batches.known(self.batches.names.index(name)))
            elif (identity := self._identity(spots, expression, tissue)) in self.batches.sections:
                found.append(self.batches.known(self.batches.sections[identity]))
            else:
                sample = _sample_of(spots, expression, self.features, places, self.batches.matching)
                found.append(self.batches.estimate(self.features, *sample))
        gains, shifts = np.vstack([e.gains for e in found]), np.vstack([e.shifts for e in found])
        return Effects(gains, shifts), groups

    def transform(self, expression: Expression, places: Places) -> tuple[Features, np.ndarray]:
        """The inputs of all spots, and each spot's library size over the typical one."""
        features, components = self.features, self.components
        columns = features.locate(expression.var, warn=True)
        effects, groups = self._effects(expression, places)
        if components is None:
            logged = features.logged(expression.rows(np.arange(len(groups))), columns)
            return features.standardize(logged, effects, groups), logged.depth

        scores, depth = torch.empty(len(groups), self.n_inputs), np.empty(len(groups))

        def fill(spots: slice, values: sparse.csr_array) -> None:
            logged = features.logged(values, columns)
            genes = features.standardize(logged, effects, groups[spots])
            scores[spots], depth[spots] = components.transform(genes), logged.depth

        expression.by_block(fill)
        return scores, depth

    def counts(self, expression: Expression, spots: np.ndarray) -> Tensor:
        """The ascending `spots` × the model's genes, as measured."""
        columns = self.features.locate(expression.var)[self.features.selected]
        counts = expression.rows(spots)[:, columns.clip(min=0)].toarray()
        return torch.from_numpy(counts * (columns >= 0))

    def restore(self, inputs: np.ndarray, genes: np.ndarray) -> np.ndarray:
        """The logged values of the model's `genes` that `inputs` stand for."""
        components, inputs = self.components, inputs / self.weight
        scaled = inputs[:, genes] if components is None else components.restore(inputs, genes)
        return scaled * self.features.scale[genes] + self.features.mean[genes]


def _balanced(
    fitted: Sequence[tuple[Modality, Tensor | None]], whitening: float
) -> Iterator[Modality]:
    """Scale the modalities to the same total variance, and the inputs to a mean variance of one."""
    share = sum(modality.n_inputs for modality, _ in fitted) / len(fitted)
    for modality, scores in fitted:
        weight = float(np.sqrt(share / modality.n_inputs))
        if modality.components is not None and scores is not None:
            modality = replace(modality, components=modality.components.rescaled(scores, whitening))
        elif len(fitted) > 1:
            weight /= modality.features.spread
        yield replace(modality, weight=weight)


def fit_preprocessing(
    tissue: Tissue, recipe: Recipe, choices: dict[str, Any]
) -> tuple[Recipe, list[Modality], Places]:
    """Also fills in what the recipe leaves to be measured. `choices` are the user's own values."""
    if recipe.pool_size is None:
        recipe = replace(recipe, pool_size=pool_size_for(tissue))
    if recipe.pool_size != 1 and recipe.n_components is not None:
        recipe = replace(recipe, **{**POOLED, **choices})
    places = Places(tissue, recipe)
    affordable = places.tissue.modalities[0].spots_holding(MAX_FITTED_ENTRIES)
    n_spots = min(max(affordable, MIN_FITTED_SPOTS), MAX_FITTED_SPOTS)
    sample = places.tiling.sample(n_spots, PATCH_SIZE)
    fitted = [Modality.fit(each, places, sample, recipe) for each in places.tissue.modalities]
    scores = [each.numpy() for _, each in fitted if each is not None]
    if (smoothing := recipe.smoothing) is None:
        graph, sections = among(places.smoothing.graph, sample), places.tissue.sections.codes
        measured = measure_smoothing(scores, graph, sections[sample])
        smoothing = max(measured, 0 if recipe.pool_size == 1 else MIN_POOLED_SMOOTHING)
    has_counts = len(fitted) == 1 and tissue.modalities[0].data_type != "normalized"
    recipe = replace(
        recipe.at_scale(smoothing), decodes_counts=recipe.decodes_counts and has_counts
    )
    return recipe, list(_balanced(fitted, recipe.whitening)), places


def network_inputs(modalities: Sequence[Modality], places: Places) -> tuple[Features, np.ndarray]:
    """All modalities side by side, and each spot's depth in the one that saw it best."""
    pairs = zip(modalities, places.tissue.modalities, strict=True)
    parts, depths = zip(
        *(modality.transform(data, places) for modality, data in pairs), strict=True
    )
    weights = [modality.weight for modality in modalities]
    if len(parts) == 1:
        return parts[0], depths[0]
    if isinstance(parts[0], ShiftedSparse):
        return ShiftedSparse.side_by_side(parts, weights), np.max(depths, axis=0)
    return torch.cat(list(map(torch.mul, parts, weights)), dim=1), np.max(depths, axis=0)
