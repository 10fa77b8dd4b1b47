"""The keys that a one-call function was given, so that later calls need not repeat them."""

from typing import Any

from tissuevi import _constants as keys
from tissuevi._inputs import Data

_DEFAULTS = {"spatial_key": keys.SPATIAL, "sample_key": None, "layer": None, "data_type": "counts"}


def record_run(data: Data, key: str, **settings: Any) -> None:
    """Write `uns[key + "_params"]`."""
    given = {name: value for name, value in settings.items() if isinstance(value, str)}
    data.uns[key + keys.PARAMS_SUFFIX] = given


def run_setting(data: Data, key: str, name: str) -> Any:
    """The recorded setting or its default. Sections whose column was dropped are forgotten."""
    recorded = data.uns.get(key.removesuffix(keys.REFINED_SUFFIX) + keys.PARAMS_SUFFIX, {})
    value = recorded.get(name, _DEFAULTS[name])
    return None if name == "sample_key" and value not in data.obs else value
