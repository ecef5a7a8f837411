"""Our datasets, as docs/format.md describes them, and other tools' samples. Nothing here builds or loads one."""
