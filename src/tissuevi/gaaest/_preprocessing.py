"""From a tissue to the network's inputs: fitted on a sample, applied a block at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor

from tissuevi._inputs import Expression, Groups, Tissue, gene_identifiers, members
from tissuevi._sparse import ShiftedSparse
from tissuevi.pp._autocorrelation import measure_smoothing
from tissuevi.pp._batches import BatchCorrection, Matching
from tissuevi.pp._features import Components, Effects, FeatureMap, Logged
from tissuevi.pp._graph import among
from tissuevi.pp._novelty import N_FURTHER_AXES, N_KNOWN_AXES, KnownTissue
from tissuevi.pp._pool_size import pool_size_for
from tissuevi.pp._shared_genes import padded_genes, shared_genes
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


class Inputs(NamedTuple):
    """What the network sees of each place, its library size over the typical one, its novelty."""

    features: Features
    depth: np.ndarray
    novelty: np.ndarray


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


def _parts(
    expression: Expression, features: FeatureMap, tissue: Tissue
) -> Iterator[tuple[np.ndarray, int]]:
    """The spots of each section or batch within it, and a checksum that no order or name alters."""
    batches = tissue.batches or tissue.sections
    digests = expression.digests(features.locate(expression.var)[features.selected])
    for spots in members(batches.codes * len(tissue.sections.names) + tissue.sections.codes):
        yield spots, int(np.sum(digests[spots] * (digests[spots] >> 32)) >> 1)


@dataclass
class Modality:
    """The fitted preprocessing of one modality. Its inputs are multiplied by `weight`.

    Without `batches`, other sections are taken as they come; without `known`, none is novel.
    """

    features: FeatureMap
    batches: BatchCorrection | None
    components: Components | None
    known: KnownTissue | None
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
        matching, n_components = Matching(), recipe.n_components or N_KNOWN_AXES + N_FURTHER_AXES
        centred = matching.centred(features, logged, groups)
        within = Components.fit(centred, n_components)
        batches = tissue.batches or Groups(np.zeros(tissue.n_spots, np.intp), [""])
        named = zip(batches.names, members(batches.codes), strict=True)
        each: Iterable = (
            (name, *_sample_of(own, expression, features, places, matching))
            for name, own in sorted(named, key=lambda batch: -len(batch[1]))
        )
        if len(batches.names) == 1:
            each = [(batches.names[0], logged, graph)]
        correction = BatchCorrection.fit(features, within, each, matching)
        for own, checksum in _parts(expression, features, tissue):
            batch = batches.names[batches.codes[own[0]]]
            correction.sections[checksum] = correction.names.index(batch)
        genes, components = centred, within
        if len(batches.names) > 1:
            rows = pd.Index(correction.names).get_indexer(batches.names)[batches.codes[spots]]
            genes = features.standardize(logged, correction.effects, rows)
            components = Components.fit(genes, n_components)
        known = KnownTissue.fit(features, genes, components, graph)
        if recipe.n_components is None:
            return cls(features, correction, None, known), None
        return cls(features, correction, components, known), components.transform(genes)

    @property
    def n_inputs(self) -> int:
        """The number of components or, without them, of genes."""
        return len(self.features.selected if self.components is None else self.components.unit)

    def _new_section(
        self, spots: np.ndarray, expression: Expression, places: Places
    ) -> tuple[Effects, np.ndarray]:
        """The effect of a section that was not trained on, and its distances from the known."""
        features, batches, tissue = self.features, self.batches, places.tissue
        matching = Matching() if batches is None else batches.matching
        logged, graph = _sample_of(spots, expression, features, places, matching)
        section = tissue.sections.names[tissue.sections.codes[spots[0]]]
        batch = tissue.batches and tissue.batches.names[tissue.batches.codes[spots[0]]]
        lowest = np.abs(features.mean) if batches is None else batches.lowest_means(features)
        is_padded = padded_genes(abs(logged.values).sum(axis=0), lowest * logged.is_present)
        if is_padded.any():
            how = f"missing or zero throughout {repr(section) if section else 'the section'}"
            features.check_missing(is_padded | ~logged.is_present, how, warn=True)
            logged.is_present &= ~is_padded
        effect, foreign = Effects.none(len(lowest)), 0.0
        if batches is not None and batch in batches.names:
            effect = batches.known(batches.names.index(batch))
        elif batches is not None:
            effect, foreign = batches.estimate(features, section, logged, graph)
        effect.shifts = np.where(is_padded, features.mean, effect.shifts)
        if self.known is None:
            return effect, np.zeros(len(spots))

        axes = self.known.axes_for(features.standardize(logged, effect))
        columns, scores = features.locate(expression.var), []
        for run in np.array_split(spots, ceil(len(spots) / matching.max_spots)):
            genes = features.standardize(features.logged(expression.rows(run), columns), effect)
            scores.append(genes @ axes)
        distances = self.known.distances(torch.cat(scores), among(places.graph, spots))
        # The correction would hide that the section as a whole is another kind of tissue.
        return effect, np.maximum(distances, foreign**2)

    def transform(self, expression: Expression, places: Places) -> Inputs:
        """Each section is taken alone. Those of the training data have no novelty."""
        features, components, n_places = self.features, self.components, places.tissue.n_spots
        columns, groups = features.locate(expression.var, warn=True), np.zeros(n_places, np.intp)
        found, distances = [], np.zeros(n_places)
        for number, (spots, checksum) in enumerate(_parts(expression, features, places.tissue)):
            if self.batches is not None and checksum in self.batches.sections:
                effect = self.batches.known(self.batches.sections[checksum])
            else:
                effect, distances[spots] = self._new_section(spots, expression, places)
            groups[spots] = number
            found.append(effect)
        effects = Effects(np.vstack([e.gains for e in found]), np.vstack([e.shifts for e in found]))
        novelty = distances / (1 + distances)
        if components is None:
            logged = features.logged(expression.rows(np.arange(n_places)), columns)
            return Inputs(features.standardize(logged, effects, groups), logged.depth, novelty)

        scores, depth = torch.empty(n_places, self.n_inputs), np.empty(n_places)

        def fill(spots: slice, values: sparse.csr_array) -> None:
            logged = features.logged(values, columns)
            genes = features.standardize(logged, effects, groups[spots])
            scores[spots], depth[spots] = components.transform(genes), logged.depth

        expression.by_block(fill)
        return Inputs(scores, depth, novelty)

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


def network_inputs(modalities: Sequence[Modality], places: Places) -> Inputs:
    """All modalities side by side, with the largest depth and novelty that any of them gives."""
    pairs = zip(modalities, places.tissue.modalities, strict=True)
    parts, depths, novelties = zip(*(m.transform(data, places) for m, data in pairs), strict=True)
    weights, features = [modality.weight for modality in modalities], parts[0]
    if len(parts) > 1 and isinstance(features, ShiftedSparse):
        features = ShiftedSparse.side_by_side(parts, weights)
    elif len(parts) > 1:
        features = torch.cat(list(map(torch.mul, parts, weights)), dim=1)
    return Inputs(features, np.max(depths, axis=0), np.max(novelties, axis=0))
