"""Reads Google-style docstrings, from which the help of the commands and docs/reference.md are made."""

import inspect
import re


def summary(documented: object) -> str:
    """The first paragraph, on one line."""
    first_paragraph = (inspect.getdoc(documented) or "").partition("\n\n")[0]
    return " ".join(first_paragraph.split())


def section(documented: object, title: str) -> str:
    """The lines below a heading such as "Returns", without their indentation."""
    found = re.search(rf"^{title}:\n((?: +.*\n|\n)+)", (inspect.getdoc(documented) or "") + "\n", re.MULTILINE)
    return inspect.cleandoc("\n" + found[1]) if found else ""


def entries(documented: object, title: str = "Args") -> dict[str, str]:
    """What a section says of each name. An entry goes on in the lines that are indented below it."""
    found = re.findall(r"^\**(\w+): (.*(?:\n +.*)*)", section(documented, title), re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in found}
