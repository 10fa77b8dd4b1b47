"""One modality's inputs: fitted on a sample, applied a block at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor

from tissuevi.data import Expression, Groups, Tissue, members, padded_genes, shared_genes
from tissuevi.spatial import Tiling, among

from ._batches import BatchCorrection, Matching
from ._components import Components
from ._genes import Effects, GeneScaler, Logged
from ._inputs import Features
from ._nodes import Nodes
from ._novelty import N_FURTHER_AXES, N_KNOWN_AXES, KnownTissue
from ._settings import PreprocessingSettings


class ModalityInputs(NamedTuple):
    """What the network sees of each node, its library size over the typical one, its novelty."""

    features: Features
    depth: np.ndarray
    novelty: np.ndarray


def _sample_of(
    spots: np.ndarray,
    expression: Expression,
    scaler: GeneScaler,
    nodes: Nodes,
    matching: Matching,
) -> tuple[Logged, sparse.csr_array]:
    """Patches of one batch, chosen without regard to the others, and the graph among them."""
    tissue = nodes.tissue
    tiling = Tiling(tissue.coordinates[spots], tissue.sections.codes[spots])
    spots = spots[tiling.sample(matching.max_spots, matching.patch_size)]
    logged = scaler.logged(expression.rows(spots), scaler.locate(expression))
    return logged, among(nodes.graph, spots)


def _parts(
    expression: Expression, scaler: GeneScaler, tissue: Tissue
) -> Iterator[tuple[np.ndarray, int]]:
    """The spots of each section or batch within it, and a checksum that no order or name alters."""
    batches = tissue.batches or tissue.sections
    digests = expression.digests(scaler.locate(expression)[scaler.selected])
    for spots in members(batches.codes * len(tissue.sections.names) + tissue.sections.codes):
        yield spots, int(np.sum(digests[spots] * (digests[spots] >> 32)) >> 1)


@dataclass
class ModalityPreprocessor:
    """The fitted preprocessing of one modality. Its inputs are multiplied by `weight`.

    Without `batches`, other sections are taken as they come; without `known`, none is novel.
    """

    scaler: GeneScaler
    batches: BatchCorrection | None
    components: Components | None
    known: KnownTissue | None
    weight: float = 1.0

    @classmethod
    def fit(
        cls,
        expression: Expression,
        nodes: Nodes,
        spots: np.ndarray,
        settings: PreprocessingSettings,
    ) -> tuple[Self, Tensor | None]:
        """Fit to the sample `spots`. Also gives their scores, if the settings take components."""
        tissue, values = nodes.tissue, expression.rows(spots)
        is_shared, graph = shared_genes(expression, tissue), among(nodes.graph, spots)
        groups = None if tissue.batches is None else tissue.batches.codes[spots]
        scaler = GeneScaler.fit(
            values,
            expression.var,
            is_shared & ~expression.left_out,
            expression.data_type,
            graph,
            groups,
            n_top_genes=settings.n_top_genes
            if tissue is nodes.original
            else settings.n_pooled_genes,
            selection=settings.gene_selection,
            target_sum=settings.target_sum,
            scaling=settings.gene_scaling,
        )
        logged = scaler.logged(values, scaler.locate(expression))
        matching = Matching.for_study(len(tissue.batches.names) if tissue.batches else 1)
        n_components = settings.n_components or N_KNOWN_AXES + N_FURTHER_AXES
        centred = matching.centred(scaler, logged, groups)
        within = Components.fit(centred, n_components)
        batches = tissue.batches or Groups(np.zeros(tissue.n_spots, np.intp), [""])
        named = zip(batches.names, members(batches.codes), strict=True)
        each: Iterable = (
            (name, *_sample_of(own, expression, scaler, nodes, matching))
            for name, own in sorted(named, key=lambda batch: -len(batch[1]))
        )
        if len(batches.names) == 1:
            each = [(batches.names[0], logged, graph)]
        correction = BatchCorrection.fit(scaler, within, each, matching)
        for own, checksum in _parts(expression, scaler, tissue):
            batch = batches.names[batches.codes[own[0]]]
            correction.sections[checksum] = correction.names.index(batch)
        genes, components = centred, within
        if len(batches.names) > 1:
            rows = pd.Index(correction.names).get_indexer(batches.names)[batches.codes[spots]]
            genes = scaler.standardize(logged, correction.effects, rows)
            components = Components.fit(genes, n_components)
        known = KnownTissue.fit(scaler, genes, components, graph)
        if settings.n_components is None:
            return cls(scaler, correction, None, known), None
        return cls(scaler, correction, components, known), components.transform(genes)

    @property
    def n_inputs(self) -> int:
        """The number of components or, without them, of genes."""
        return len(self.scaler.selected if self.components is None else self.components.unit)

    def _new_section(
        self, spots: np.ndarray, expression: Expression, nodes: Nodes
    ) -> tuple[Effects, np.ndarray]:
        """The effect of a section that was not trained on, and its distances from the known."""
        scaler, batches, tissue = self.scaler, self.batches, nodes.tissue
        matching = Matching() if batches is None else batches.matching
        logged, graph = _sample_of(spots, expression, scaler, nodes, matching)
        section = tissue.sections.names[tissue.sections.codes[spots[0]]]
        batch = tissue.batches and tissue.batches.names[tissue.batches.codes[spots[0]]]
        lowest = np.abs(scaler.mean) if batches is None else batches.lowest_means(scaler)
        is_padded = padded_genes(abs(logged.values).sum(axis=0), lowest * logged.is_present)
        is_padded &= not expression.holds_types
        if is_padded.any():
            how = f"missing or zero throughout {repr(section) if section else 'the section'}"
            scaler.check_missing(is_padded | ~logged.is_present, how, expression, warn=True)
            logged.is_present &= ~is_padded
        effect, foreign = Effects.none(len(lowest)), 0.0
        if batches is not None and batch in batches.names:
            effect = batches.known(batches.names.index(batch))
        elif batches is not None:
            effect, foreign = batches.estimate(scaler, section, logged, graph)
        effect.shifts = np.where(is_padded, scaler.mean, effect.shifts)
        if self.known is None:
            return effect, np.zeros(len(spots))

        axes = self.known.axes_for(scaler.standardize(logged, effect))
        columns, scores = scaler.locate(expression), []
        for run in np.array_split(spots, ceil(len(spots) / matching.max_spots)):
            genes = scaler.standardize(scaler.logged(expression.rows(run), columns), effect)
            scores.append(genes @ axes)
        distances = self.known.distances(torch.cat(scores), among(nodes.graph, spots))
        # The correction would hide that the section as a whole is another kind of tissue.
        return effect, np.maximum(distances, foreign**2)

    def transform(self, expression: Expression, nodes: Nodes) -> ModalityInputs:
        """Each section is taken alone. Those of the training data have no novelty."""
        scaler, components, n_nodes = self.scaler, self.components, nodes.tissue.n_spots
        columns, groups = scaler.locate(expression, warn=True), np.zeros(n_nodes, np.intp)
        found, distances = [], np.zeros(n_nodes)
        for number, (spots, checksum) in enumerate(_parts(expression, scaler, nodes.tissue)):
            if self.batches is not None and checksum in self.batches.sections:
                effect = self.batches.known(self.batches.sections[checksum])
            else:
                effect, distances[spots] = self._new_section(spots, expression, nodes)
            groups[spots] = number
            found.append(effect)
        effects = Effects(np.vstack([e.gains for e in found]), np.vstack([e.shifts for e in found]))
        novelty = distances / (1 + distances)
        if components is None:
            logged = scaler.logged(expression.rows(np.arange(n_nodes)), columns)
            return ModalityInputs(
                scaler.standardize(logged, effects, groups), logged.depth, novelty
            )

        scores, depth = torch.empty(n_nodes, self.n_inputs), np.empty(n_nodes)

        def fill(spots: slice, values: sparse.csr_array) -> None:
            logged = scaler.logged(values, columns)
            genes = scaler.standardize(logged, effects, groups[spots])
            scores[spots], depth[spots] = components.transform(genes), logged.depth

        expression.by_block(fill)
        return ModalityInputs(scores, depth, novelty)

    def counts(self, expression: Expression, spots: np.ndarray) -> Tensor:
        """The ascending `spots` × the model's genes, as measured."""
        columns = self.scaler.locate(expression)[self.scaler.selected]
        counts = expression.rows(spots)[:, columns.clip(min=0)].toarray()
        counts[:, columns < 0] = 0
        return torch.from_numpy(counts)

    def restore(self, inputs: np.ndarray, genes: np.ndarray) -> np.ndarray:
        """The logged values of the model's `genes` that `inputs` stand for."""
        components, inputs = self.components, inputs / self.weight
        scaled = inputs[:, genes] if components is None else components.restore(inputs, genes)
        return scaled * self.scaler.scale[genes] + self.scaler.mean[genes]
