"""`model.pt`: scvi's layout, holding only tensors and plain Python values."""

import dataclasses
import pickle
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

FORMAT_VERSION = 1

_VERSION_KEY = "tissuevi_format"
_KIND = "__kind__"


def encode(value: Any) -> Any:
    """Turn arrays, numeric tables and dataclasses into tagged dictionaries of plain values."""
    match value:
        case np.generic():
            return value.item()
        case None | bool() | int() | float() | str():
            return value
        case np.ndarray():
            return {_KIND: "array", "values": torch.tensor(np.ascontiguousarray(value))}
        case pd.DataFrame():
            return {_KIND: "table", "table": encode(value.to_dict("tight"))}
        case Mapping():
            return {key: encode(item) for key, item in value.items()}
        case list() | tuple():
            return [encode(item) for item in value]
        case _ if dataclasses.is_dataclass(value):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return {_KIND: type(value).__name__, **encode(fields)}
    raise TypeError(f"A saved model holds plain data only, not {type(value).__name__}.")


def decode(value: Any, classes: Iterable[type]) -> Any:
    """Undo `encode`. Only the dataclasses in `classes` can be built."""
    if isinstance(value, list):
        return [decode(item, classes) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {key: decode(item, classes) for key, item in value.items()}
    match fields.pop(_KIND, None):
        case None:
            return fields
        case "array":
            return fields["values"].numpy()
        case "table":
            return pd.DataFrame.from_dict(fields["table"], orient="tight")
        case kind:
            return {cls.__name__: cls for cls in classes}[kind](**fields)


def write_model(path: Path, state: Mapping, var_names: list[str], attributes: Mapping) -> None:
    """Write the weights, gene names and fitted attributes of a model."""
    content = {
        "model_state_dict": {name: tensor.cpu() for name, tensor in state.items()},
        "var_names": var_names,
        "attr_dict": encode(attributes),
        _VERSION_KEY: FORMAT_VERSION,
    }
    torch.save(content, path)


def read_model(path: Path) -> dict[str, Any]:
    """Open a model file without running anything in it. Its `attr_dict` is still encoded."""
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
    return content
