"""How an option is declared, and how a class of options checks its values. The options are in `options.py`.

An option is a field of a frozen dataclass that also carries a `Declaration`: its parser, its help and its group.
The command line, the config file, the signature of `build` and docs/reference.md are all made from these.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from shardwriter import values
from shardwriter.errors import OptionError, did_you_mean


@dataclass(frozen=True)
class Declaration:
    group: str  # its heading in --help
    metavar: str  # what stands for its value in --help
    parse: values.Parser
    help: str
    default: Any = None
    shown_default: str = ""  # the default in words, where the value itself would say little
    needs: tuple[str, ...] = ()  # options of which one must be set for this one to mean anything
    keeps_none: bool = False  # whether the word "none" is a value, which otherwise unsets an option without a default

    @property
    def default_in_words(self) -> str:
        """Empty for a switch, and for an option that does nothing until it is given."""
        if self.shown_default:
            return self.shown_default
        if self.default is None or self.default is False or self.default == ():
            return ""
        return str(self.default)

    def parsed(self, name: str, value: Any) -> Any:
        """The checked value. None gives the default."""
        if value is None:
            return self.default
        if self.default is None and not self.keeps_none and isinstance(value, str) and value == "none":
            return None
        return values.checked(flag_of(name), value, self.parse)


def option(
    group: str,
    metavar: str,
    parse: values.Parser,
    help: str,
    *,
    default: Any = None,
    shown_default: str = "",
    needs: str = "",
    keeps_none: bool = False,
) -> Any:
    """Declares an option that takes a value. `needs` holds names with spaces between them."""
    declaration = Declaration(group, metavar, parse, help, default, shown_default, tuple(needs.split()), keeps_none)
    return field(default=default, metadata={"declaration": declaration})


def choice(group: str, choices: str, help: str, *, needs: str = "") -> Any:
    """Declares an option that takes one of the words in "a|b|c". The first is the default."""
    words = choices.split("|")
    return option(group, choices, values.one_of(*words), help, default=words[0], needs=needs)


def switch(group: str, help: str, *, needs: str = "") -> Any:
    """Declares an option that is off until it is given."""
    return option(group, "", values.flag, help, default=False, needs=needs)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The base of every class of options. Making one parses its values, so `size="768x512"` becomes (768, 512).

    `parse` is for what a user has typed. It also refuses an unknown name, and an option that would have no effect.
    """

    def __post_init__(self) -> None:
        for name, declaration in self.declarations().items():
            value = getattr(self, name)
            if value is not declaration.default:
                object.__setattr__(self, name, declaration.parsed(name, value))

    @classmethod
    def declarations(cls) -> dict[str, Declaration]:
        """The options of this class, by name."""
        return {item.name: item.metadata["declaration"] for item in fields(cls)}

    @classmethod
    def parse(cls, given: Mapping[str, Any], stored: Mapping[str, Any] | None = None) -> Self:
        """`given` on top of the settings that a dataset has `stored`. None or "none" restores a default."""
        declarations = cls.declarations()
        parsed = {}
        for name, value in {**(stored or {}), **given}.items():
            if name not in declarations:
                raise OptionError(f"there is no option {name!r}{did_you_mean(name, declarations)}")
            parsed[name] = declarations[name].parsed(name, value)

        for name, declaration in declarations.items():
            is_set = parsed.get(name, declaration.default) != declaration.default
            if not is_set or not declaration.needs or any(parsed.get(other) for other in declaration.needs):
                continue
            if name in given:
                raise OptionError(f"{flag_of(name)} needs {' or '.join(map(flag_of, declaration.needs))}")
            del parsed[name]  # It was stored for the sake of an option that is now unset.
        return cls(**parsed)
