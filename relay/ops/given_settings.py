"""The `settings` argument of `relay.schema` and `relay.testing`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from relay import config
from relay.config import Settings

GivenSettings = str | os.PathLike[str] | Mapping[str, Any] | None


def load_given(given: GivenSettings) -> Settings:
    """Loads a settings file, or a dict of the same shape. Without either, the file that RELAY_CONFIG names.

    As for a command, the environment overrides a file, and what is given in code overrides the environment.
    """
    if isinstance(given, Mapping):
        flags: dict[tuple[str, ...], object] = {}
        for section, table in given.items():
            if isinstance(table, Mapping):
                flags |= {(section, key): value for key, value in table.items()}
            else:
                flags[(section,)] = table  # which the settings refuse by name
        return config.load(None, flags)
    file = given or os.environ.get("RELAY_CONFIG")
    return config.load(Path(file) if file else None)
