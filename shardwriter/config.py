"""Options from a TOML file, local or remote."""

from collections.abc import Mapping
from typing import Any

from shardwriter.errors import OptionError
from shardwriter.storage import Location, read_location, redact


def read_config(location: Location, storage_options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Keys may be spelled as flags are, with hyphens."""
    import tomllib

    try:
        content = tomllib.loads(read_location(location, storage_options).decode("utf-8-sig"))
    except ValueError as error:
        raise OptionError(f"{redact(str(location))} is not TOML in UTF-8: {error}") from None
    return {name.replace("-", "_"): value for name, value in content.items()}
