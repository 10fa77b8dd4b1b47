"""`model.pt`: scvi's layout, holding only tensors and plain Python values."""

import dataclasses
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from ._migrations import KIND, MIGRATIONS

FORMAT_VERSION = len(MIGRATIONS) + 1

_VERSION_KEY = "tissuevi_format"

# The dataclasses that a model saves, under the names that they have in the file.
Kinds = Mapping[str, type]


def encode(value: Any, kinds: Kinds) -> Any:
    """Turn arrays, numeric tables and dataclasses into tagged dictionaries of plain values."""
    match value:
        case np.generic():
            return value.item()
        case None | bool() | int() | float() | str():
            return value
        case np.ndarray():
            return {KIND: "array", "values": torch.tensor(np.ascontiguousarray(value))}
        case pd.DataFrame():
            return {KIND: "table", "table": encode(value.to_dict("tight"), kinds)}
        case Mapping():
            return {key: encode(item, kinds) for key, item in value.items()}
        case list() | tuple():
            return [encode(item, kinds) for item in value]
        case _ if type(value) in kinds.values():
            kind = next(name for name, cls in kinds.items() if type(value) is cls)
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return {KIND: kind, **encode(fields, kinds)}
    raise TypeError(f"A saved model holds plain data only, not {type(value).__name__}.")


def decode(value: Any, kinds: Kinds) -> Any:
    """Undo `encode`. Only the dataclasses in `kinds` can be built."""
    if isinstance(value, list):
        return [decode(item, kinds) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {key: decode(item, kinds) for key, item in value.items()}
    match fields.pop(KIND, None):
        case None:
            return fields
        case "array":
            return fields["values"].numpy()
        case "table":
            return pd.DataFrame.from_dict(fields["table"], orient="tight")
        case kind:
            return kinds[kind](**fields)


def write_model(path: Path, state: Mapping, var_names: list[str], attributes: Mapping) -> None:
    """Write the weights, gene names and encoded attributes of a model."""
    content = {
        "model_state_dict": {name: tensor.cpu() for name, tensor in state.items()},
        "var_names": var_names,
        "attr_dict": attributes,
        _VERSION_KEY: FORMAT_VERSION,
    }
    torch.save(content, path)


def read_model(path: Path) -> dict[str, Any]:
    """Open a model file without running anything in it. Its `attr_dict` is still encoded.

    The content has the newest format, whichever the file has.
    """
    if not path.is_file():
        raise ValueError(f"There is no saved model at {path}. Pass the folder given to save().")
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is truncated or is not a model file. Copy or save it again.")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{path} holds more than plain data and could run code, so it was not opened. "
            "tissuevi does not write such files."
        ) from error
    if not isinstance(content, dict) or _VERSION_KEY not in content:
        raise ValueError(f"{path} was not saved by tissuevi.")
    if content[_VERSION_KEY] > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {content[_VERSION_KEY]}, and this tissuevi reads up to "
            f"{FORMAT_VERSION}. Upgrade tissuevi."
        )
    for migrate in MIGRATIONS[content[_VERSION_KEY] - 1 :]:
        migrate(content)
    return content
