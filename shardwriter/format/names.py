"""What files and samples are called."""

import hashlib
import re
import unicodedata
from collections.abc import Sequence

MANIFEST = "manifest.json"
SIZES = "sizes.json"
REJECTS = "rejects.jsonl"
HUGGING_FACE = ".huggingface.yaml"
LEDGER_FOLDER = "ledger/"
MARKER = LEDGER_FOLDER + "about.txt"  # written first: a folder with it and no manifest is unfinished
MARKER_TEXT = b"shardwriter keeps this folder to resume and update the dataset. Readers do not need it.\n"
UNDO = LEDGER_FOLDER + "undo.ledger"  # there from the start of an update or append to its end
FOREIGN_FOLDER = ".shardwriter"  # holds the indexes of other people's shards

KEY_LENGTH = 24


def sample_key(source_name: str, path: str) -> str:
    """96 bits of hex. macOS decomposes the accents in a name and other systems do not, hence NFC."""
    text = unicodedata.normalize("NFC", f"{source_name}\0{path}")
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=KEY_LENGTH // 2).hexdigest()


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


def index_name(shard: str) -> str:
    return shard.removesuffix(".tar") + ".index"


def ledger_name(number: int) -> str:
    return f"{LEDGER_FOLDER}shard-{number:06d}.ledger"


def inputs_name(manifest_checksum: str) -> str:
    return f"{LEDGER_FOLDER}inputs-{manifest_checksum}.ledger"


def table_name(checksum: int) -> str:
    return f"table-{checksum:016x}.index"


def shard_number(name: str) -> int | None:
    """The number in the name of a shard, its index or its ledger."""
    match = re.fullmatch(rf"(?:{LEDGER_FOLDER})?shard-(\d{{6,}})\.(?:tar|index|ledger)", name)
    return int(match[1]) if match else None


def is_replaceable(name: str) -> bool:
    """Whether a build gave this name, and so may delete the file when no manifest needs it."""
    by_content = re.fullmatch(rf"table-[0-9a-f]{{16}}\.index|{LEDGER_FOLDER}inputs-[0-9a-f]{{16}}\.ledger", name)
    return by_content is not None or shard_number(name) is not None


def brace_pattern(numbers: Sequence[int], prefix: str = "shard-", digits: int = 6, suffix: str = ".tar") -> str:
    """Names exactly these shards, in the shell notation that webdataset and open_clip expand."""
    runs: list[list[int]] = []  # the first and last of each run of consecutive numbers
    for number in numbers:
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    parts = []
    for first, last in runs:
        low, high = str(first).zfill(digits), str(last).zfill(digits)
        parts.append(low if first == last else "{" + low + ".." + high + "}")
    choice = parts[0] if len(parts) == 1 else "{" + ",".join(parts) + "}"
    return prefix + choice + suffix
