"""Treat an AnnData and a MuData alike."""

from collections.abc import Mapping, Sequence

import pandas as pd
from anndata import AnnData
from mudata import MuData

from tissuevi.data import keys

from ._checks import check_key

type Data = AnnData | MuData


def modality_names(mdata: MuData, chosen: Sequence[str] | Mapping[str, str] | None) -> list[str]:
    """The modalities to use. A mapping is scvi-tools' form, from arguments to modalities."""
    if not isinstance(mdata, MuData):
        raise ValueError("Only a MuData has modalities. Use setup_anndata for an AnnData.")
    if isinstance(chosen, Mapping):
        names = dict.fromkeys(chosen.values() or mdata.mod)
    elif chosen:
        return [chosen] if isinstance(chosen, str) else list(dict.fromkeys(chosen))
    else:
        names = mdata.mod
    return sorted(names, key=lambda name: name.lower() != keys.RNA)


def modalities_of(data: Data, names: Sequence[str] | None) -> dict[str, AnnData]:
    """The AnnData of each modality in use, under the name that messages give it."""
    if isinstance(data, AnnData):
        if names is not None and len(names) > 1:
            raise ValueError(f"This model needs a MuData with the modalities {list(names)}.")
        return {"adata": data}
    if names is None:
        raise ValueError("This takes an AnnData. Pass one modality, or use setup_mudata.")
    for name in names:
        check_key("modality", name, data.mod, "mdata.mod")
        if not data.mod[name].obs_names.equals(data.obs_names):
            raise ValueError(
                f"mdata[{name!r}] does not have the MuData's spots in the same order. Give all "
                "modalities the same spots, as muon.pp.intersect_obs does, and build it again."
            )
    return {f"mdata[{name!r}]": data.mod[name] for name in names}


def one_modality(data: Data, name: str | None) -> tuple[str, AnnData]:
    """The modality `name`, or else the leading one, as `modalities_of` gives it."""
    names = None if isinstance(data, AnnData) and name is None else modality_names(data, name)[:1]
    return next(iter(modalities_of(data, names).items()))


def spot_table(data: Data) -> AnnData:
    """`obs`, `obsm`, `obsp` and `uns`. A MuData's own entries go before those of its modalities."""
    if isinstance(data, AnnData):
        return data
    paired = [part for part in data.mod.values() if part.obs_names.equals(data.obs_names)]
    parts = [*paired[::-1], data]
    table = AnnData(shape=(data.n_obs, 0))
    columns = {name: column.array for part in parts for name, column in part.obs.items()}
    table.obs = pd.DataFrame(columns, index=data.obs_names)
    for slot in ("obsm", "obsp", "uns"):
        for part in parts:
            getattr(table, slot).update(getattr(part, slot))
    return table


def per_modality[Value](
    value: Value | Mapping[str, Value], default: Value, names: Sequence[str]
) -> list[Value]:
    """One value goes to the leading modality."""
    if not isinstance(value, Mapping):
        return [value, *[default] * (len(names) - 1)]
    for name in value:
        check_key("modality", name, names, "the modalities in use")
    return [value.get(name, default) for name in names]
