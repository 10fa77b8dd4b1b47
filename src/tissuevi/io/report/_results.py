"""What the two models found, from the data's own slots or from a model."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pandas as pd
from anndata import AnnData

from tissuevi.base import TissueModel
from tissuevi.convvae import SpatialConvVAE
from tissuevi.data import Data, keys, read_confidence, read_domains, run_setting, spot_table
from tissuevi.gaaest import GAAEST


@dataclass
class Run:
    """How a result was made, if that is known."""

    methods: str = ""
    settings: list[str] = field(default_factory=list)

    @classmethod
    def recorded(cls, table: AnnData, key: str) -> Self:
        """As the run under `key` left it in `uns`."""
        params = table.uns.get(key + keys.PARAMS_SUFFIX, {})
        return cls(params.get("methods", ""), list(params.get("settings", [])))

    @classmethod
    def of(cls, model: TissueModel) -> Self:
        """As the model has it now."""
        return cls(**model.describe_run())


@dataclass
class Domains:
    """Labels from elsewhere, or edited since, have no `confidence` and no `checks`."""

    labels: pd.Categorical
    confidence: np.ndarray | None = None
    checks: list[str] | None = None
    run: Run = field(default_factory=Run)

    @classmethod
    def find(cls, data: Data, key: str, model: GAAEST | None) -> Self | None:
        """Those in `obs[key]`, or else the model's."""
        table = spot_table(data)
        labels = read_domains(table.obs, key) if key in table.obs else None
        if model is not None and (labels is None or model.domains_.rule is not None):
            own = pd.Categorical(model.predict(data))
            if labels is None or pd.Series(labels).astype(str).equals(pd.Series(own).astype(str)):
                chances = model.predict(data, soft=True).to_numpy()
                confidence = np.where(own.isna(), np.nan, chances[np.arange(len(own)), own.codes])
                checks = model.check_domains(adata=data)["message"].tolist()
                return cls(own if labels is None else labels, confidence, checks, Run.of(model))
        if labels is None:
            return None
        with suppress(KeyError, ValueError):
            confidence = read_confidence(table, key)
            checks = list(table.uns[key + keys.CHECKS_SUFFIX]["message"])
            return cls(labels, confidence, checks, Run.recorded(table, key))
        return cls(labels)


@dataclass
class Modules:
    """`table` is that of `describe_modules`."""

    table: pd.DataFrame
    scores: pd.DataFrame
    run: Run

    @classmethod
    def find(cls, data: Data, key: str, model: SpatialConvVAE | None) -> Self | None:
        """The model's, or else those of the run `key`."""
        if model is not None and model.modules_ is not None:
            scores = model.get_module_scores(data)
            return cls(model.describe_modules(scores, data), scores, Run.of(model))
        table = spot_table(data)
        if key + keys.MODULES_SUFFIX not in table.uns or run_setting(table, key, "use_rep") is None:
            return None
        described = table.uns[key + keys.MODULES_SUFFIX].set_index(keys.MODULE)
        return cls(described, table.obsm[key + keys.MODULE_SCORES_SUFFIX], Run.recorded(table, key))
