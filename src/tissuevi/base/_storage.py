"""`model.pt`: scvi's layout, holding only tensors and plain Python values."""

import dataclasses
import pickle
import zipfile
from collections.abc import Callable, Mapping, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from ._migrations import KIND, MIGRATIONS

FORMAT_VERSION = len(MIGRATIONS) + 1

_VERSION_KEY, _STAGES_KEY = "tissuevi_format", "tissuevi_stages"

Kinds = Mapping[str, type]


class Stage(NamedTuple):
    """What one stage of a model saves.

    `kinds` are its dataclasses, under the names that they have in the file. Each of `migrations`
    takes the file's content from one version of the stage to the next.
    """

    kinds: Kinds
    migrations: Sequence[Callable[[dict[str, Any]], None]] = ()


def _all_kinds(stages: Mapping[str, Stage]) -> Kinds:
    return {name: kind for stage in stages.values() for name, kind in stage.kinds.items()}


def _encode(value: Any, kinds: Kinds) -> Any:
    """Turn arrays, numeric tables and dataclasses into tagged dictionaries of plain values."""
    match value:
        case np.generic():
            return value.item()
        case None | bool() | int() | float() | str():
            return value
        case np.ndarray():
            return {KIND: "array", "values": torch.tensor(np.ascontiguousarray(value))}
        case pd.DataFrame():
            return {KIND: "table", "table": _encode(value.to_dict("tight"), kinds)}
        case Mapping():
            return {key: _encode(item, kinds) for key, item in value.items()}
        case list() | tuple():
            return [_encode(item, kinds) for item in value]
        case _ if type(value) in kinds.values():
            kind = next(name for name, cls in kinds.items() if type(value) is cls)
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return {KIND: kind, **_encode(fields, kinds)}
    raise TypeError(f"A saved model holds plain data only, not {type(value).__name__}.")


def _decode(value: Any, kinds: Kinds) -> Any:
    """Undo `_encode`. Only the dataclasses in `kinds` can be built."""
    if isinstance(value, list):
        return [_decode(item, kinds) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {key: _decode(item, kinds) for key, item in value.items()}
    match fields.pop(KIND, None):
        case None:
            return fields
        case "array":
            return fields["values"].numpy()
        case "table":
            return pd.DataFrame.from_dict(fields["table"], orient="tight")
        case kind:
            return kinds[kind](**fields)


def decode_stages(content: dict[str, Any], stages: Mapping[str, Stage]) -> dict[str, Any]:
    """The model's attributes, with every stage brought to its newest version."""
    for name, stage in stages.items():
        if (version := content[_STAGES_KEY][name]) > len(stage.migrations) + 1:
            raise ValueError(f"The model's {name} is of a newer version. Upgrade tissuevi.")
        for migrate in stage.migrations[version - 1 :]:
            migrate(content)
    return _decode(content["attr_dict"], _all_kinds(stages))


def write_model(
    path: Path,
    stages: Mapping[str, Stage],
    state: Mapping,
    var_names: list[str],
    attributes: Mapping,
    **save_kwargs: Any,
) -> None:
    """Write the weights, gene names and attributes of a model."""
    content = {
        "model_state_dict": {name: tensor.cpu() for name, tensor in state.items()},
        "var_names": var_names,
        "attr_dict": _encode(attributes, _all_kinds(stages)),
        _VERSION_KEY: FORMAT_VERSION,
        _STAGES_KEY: {name: len(stage.migrations) + 1 for name, stage in stages.items()},
    }
    # Through memory, since torch reports a full disk as an internal error.
    torch.save(content, buffer := BytesIO(), **save_kwargs)
    path.write_bytes(buffer.getbuffer())
    if save_kwargs:
        try:
            read_model(path)
        except ValueError as error:
            raise ValueError(f"With save_kwargs={save_kwargs}, the file would not load.") from error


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
