"""Options from a TOML file, local or remote."""

from collections.abc import Mapping
from typing import Any

from shardwriter import values
from shardwriter.errors import OptionError
from shardwriter.options import AccessOptions, layered
from shardwriter.storage import Location, read_location, redact

MAX_CONFIG_BYTES = 16 << 20


def with_config(given: Mapping[str, Any]) -> dict[str, Any]:
    """The given options on top of those in the file that `config` names. The result names no file any more."""
    options = dict(given)
    if options.get("config"):
        location = values.checked("--config", options["config"], values.path)
        access = AccessOptions.parse({name: given.get(name) for name in AccessOptions.declarations()})
        options = layered(read_config(location, access.storage_options or access.source_storage_options), given)
    options.pop("config", None)
    return options


def read_config(location: Location, storage_options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Keys may be spelled as flags are, with hyphens."""
    import tomllib

    data = read_location(location, storage_options, MAX_CONFIG_BYTES)
    shown = redact(str(location))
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
