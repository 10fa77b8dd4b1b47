"""From a tissue to the network's inputs, for all modalities together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tissuevi.base import Stage
from tissuevi.data import Tissue
from tissuevi.linalg import ShiftedSparse
from tissuevi.spatial import Neighborhoods, among, measure_smoothing, pool_size_for

from ._batch_biology import Plausibility
from ._batches import BatchCorrection, Matching
from ._components import Components
from ._genes import Effects, GeneScaler
from ._inputs import GraphInputs
from ._modality import ModalityPreprocessor
from ._nodes import Nodes
from ._novelty import KnownTissue
from ._settings import PreprocessingSettings, Scale

# Genes and components are fitted on a sample, which is smaller where spots hold many genes.
MAX_FITTED_SPOTS = 32_000
MAX_FITTED_ENTRIES = 7_000_000
MIN_FITTED_SPOTS = 8000
# For pools, whose size has settled the scale already: regions span a few of them. It is also the
# least for cell types, whose niches would otherwise be those types again.
REGIONAL_SMOOTHING = 2


def _balanced(
    fitted: Sequence[tuple[ModalityPreprocessor, Tensor | None]], whitening: float
) -> Iterator[ModalityPreprocessor]:
    """Scale the modalities to the same total variance, and the inputs to a mean variance of one."""
    share = sum(modality.n_inputs for modality, _ in fitted) / len(fitted)
    for modality, scores in fitted:
        weight = float(np.sqrt(share / modality.n_inputs))
        if modality.components is not None and scores is not None:
            modality = replace(modality, components=modality.components.rescaled(scores, whitening))
        elif len(fitted) > 1:
            weight /= modality.scaler.spread
        yield replace(modality, weight=weight)


@dataclass
class Preprocessor:
    """All that was fitted before the network. The leading modality comes first."""

    settings: PreprocessingSettings
    scale: Scale
    modalities: list[ModalityPreprocessor]

    @classmethod
    def fit(cls, tissue: Tissue, settings: PreprocessingSettings) -> tuple[Self, GraphInputs]:
        """Also gives the tissue's own inputs."""
        pool_size = settings.pool_size or pool_size_for(tissue)
        nodes = Nodes(tissue, settings, pool_size)
        affordable = nodes.tissue.modalities[0].spots_holding(MAX_FITTED_ENTRIES)
        sample = nodes.tiling.sample(min(max(affordable, MIN_FITTED_SPOTS), MAX_FITTED_SPOTS))
        fit = partial(ModalityPreprocessor.fit, nodes=nodes, spots=sample, settings=settings)
        fitted = list(map(fit, nodes.tissue.modalities))
        smoothing = settings.assumed_smoothing if settings.smoothing is None else settings.smoothing
        if smoothing is None and pool_size > 1:
            smoothing = REGIONAL_SMOOTHING
        elif smoothing is None:
            scores = [each.numpy() for _, each in fitted if each is not None]
            graph, sections = among(nodes.smoothing.graph, sample), nodes.tissue.sections.codes
            measured = measure_smoothing(scores, graph, sections[sample])
            smoothing = max(measured, REGIONAL_SMOOTHING * tissue.modalities[0].holds_types)
        scale = Scale(pool_size, smoothing, settings.self_weight_at(smoothing))
        preprocessor = cls(settings, scale, list(_balanced(fitted, settings.whitening)))
        return preprocessor, preprocessor._inputs(nodes)

    @property
    def n_counted(self) -> int | None:
        """The number of genes, if the data is one modality of counts or intensities."""
        leading, *others = (each.scaler for each in self.modalities)
        return None if others or leading.target_sum is None else len(leading.selected)

    def check(self, tissue: Tissue) -> None:
        """Refuse a tissue that lacks too many of the genes."""
        for modality, expression in zip(self.modalities, tissue.modalities, strict=True):
            modality.scaler.locate(expression)

    def transform(self, tissue: Tissue) -> GraphInputs:
        """The inputs of any tissue."""
        return self._inputs(Nodes(tissue, self.settings, self.scale.pool_size))

    def _inputs(self, nodes: Nodes) -> GraphInputs:
        pairs = zip(self.modalities, nodes.tissue.modalities, strict=True)
        parts, depths, novelties = zip(
            *(m.transform(data, nodes) for m, data in pairs), strict=True
        )
        weights, features = [modality.weight for modality in self.modalities], parts[0]
        if len(parts) > 1 and isinstance(features, ShiftedSparse):
            features = ShiftedSparse.side_by_side(parts, weights)
        elif len(parts) > 1:
            features = torch.cat(list(map(torch.mul, parts, weights, strict=True)), dim=1)
        reliability = np.ones(nodes.tissue.n_spots)
        if self.settings.reliable_depth:
            reliability = (np.max(depths, axis=0) / self.settings.reliable_depth).clip(1e-3, 1)
        novelty = np.max(novelties, axis=0)
        return GraphInputs(nodes, features, reliability, novelty, self.scale.self_weight)

    def evidence(self, tissue: Tissue) -> np.ndarray:
        """From 0 for a spot that is empty in every modality to 1 for one with enough counts."""
        shares = []
        for expression, modality in zip(tissue.modalities, self.modalities, strict=True):
            if expression.data_type == "normalized":
                return np.ones(tissue.n_spots)
            typical = modality.scaler.typical_total / self.scale.pool_size
            enough = self.settings.enough_share * typical
            if expression.data_type == "counts":
                enough = max(enough, self.settings.enough_counts)
            shares.append(expression.totals / enough)
        return np.max(shares, axis=0).clip(max=1)


PREPROCESSOR_STAGE = Stage(
    {
        "preprocessor": Preprocessor,
        "preprocessing_settings": PreprocessingSettings,
        "neighborhoods": Neighborhoods,
        "scale": Scale,
        "modality": ModalityPreprocessor,
        "gene_scaler": GeneScaler,
        "components": Components,
        "batch_correction": BatchCorrection,
        "batch_matching": Matching,
        "batch_plausibility": Plausibility,
        "batch_effects": Effects,
        "known_tissue": KnownTissue,
    }
)
