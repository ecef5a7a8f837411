"""Options from a TOML file, local or remote."""

from collections.abc import Mapping
from typing import Any

from shardwriter.errors import OptionError
from shardwriter.storage import Location, read_location, redact

MAX_CONFIG_BYTES = 16 << 20


def read_config(location: Location, storage_options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Keys may be spelled as flags are, with hyphens."""
    import tomllib

    data, shown = read_location(location, storage_options, MAX_CONFIG_BYTES), redact(str(location))
    try:
        content = tomllib.loads(data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{shown} is not TOML in UTF-8: {error}") from None
    options: dict[str, Any] = {}
    for key, value in content.items():
        name = key.replace("-", "_")
        if name in options:
            raise OptionError(f"{shown} sets {name} twice, with hyphens and with underscores: keep one")
        options[name] = value
    return options
