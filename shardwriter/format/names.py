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
CHANGING = LEDGER_FOLDER + "changing.txt"  # there from a change's first new shard to its end
CHANGING_TEXT = b"A change to this dataset is under way, or was interrupted. Running it again finishes it.\n"
UNDO = LEDGER_FOLDER + "undo.ledger"  # what format 1 had in its place
VERSIONS_FOLDER = "versions/"
HISTORY_FOLDER = "history/"  # holds the tars that only older versions need
FOLLOWERS = (SIZES, REJECTS, HUGGING_FACE)  # with manifest.json, the files that follow the newest version
FOREIGN_FOLDER = ".shardwriter"  # holds the indexes of other people's shards

KEY_LENGTH = 24
_NUMBERED = re.compile(rf"(?:{LEDGER_FOLDER})?shard-(\d{{6,}})\.(?:tar|index|catalog|ledger)")


def sample_key(source_name: str, path: str) -> str:
    """96 bits of hex. macOS decomposes the accents in a name and other systems do not, hence NFC."""
    text = unicodedata.normalize("NFC", f"{source_name}\0{path}")
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=KEY_LENGTH // 2).hexdigest()


def indexed_key(shard: str, own_key: str) -> str:
    """Other people's keys may repeat from shard to shard, so ours start with the shard's name. They are valid UTF-8."""
    return f"{shard.removesuffix('.tar')}/{own_key}".encode(errors="backslashreplace").decode()


def is_sample_number(key: str) -> bool:
    """Whether another tool's key ends in a name like 000123 or sample123, which the next sample may get in its turn."""
    return re.fullmatch(r"\D*\d+", key.rpartition("/")[2]) is not None


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


def index_name(shard: str) -> str:
    return shard.removesuffix(".tar") + ".index"


def catalog_name(index: str) -> str:
    return index.removesuffix(".index") + ".catalog"


def revised_index_name(shard: str, checksum: int) -> str:
    """For a later index of another tool's shard, which keeps its name when it or the way to read it changes."""
    return f"{shard.removesuffix('.tar')}.{checksum:016x}.index"


def history_name(shard: str) -> str:
    """Where a replaced shard lies. The suffix keeps it out of a recursive search for tars."""
    return HISTORY_FOLDER + shard.removesuffix(".tar") + ".replaced"


def moved_to(name: str) -> str | None:
    """Where to look for a file that is not in its place. Only shards ever move."""
    return history_name(name) if name.endswith(".tar") else None


def version_name(number: int) -> str:
    return f"{VERSIONS_FOLDER}{number:06d}.json"


def is_version(name: str) -> bool:
    return re.fullmatch(rf"{VERSIONS_FOLDER}\d{{6,}}\.json", name) is not None


def rejects_name(checksum: str) -> str:
    """A version's own copy of rejects.jsonl."""
    return f"{VERSIONS_FOLDER}{checksum}.rejects"


def ledger_of(shard: str) -> str:
    return LEDGER_FOLDER + shard.removesuffix(".tar") + ".ledger"


def ledger_name(number: int) -> str:
    return ledger_of(shard_name(number))


def inputs_name(manifest_checksum: str) -> str:
    return f"{LEDGER_FOLDER}inputs-{manifest_checksum}.ledger"


def table_name(checksum: int) -> str:
    return f"table-{checksum:016x}.index"


def shard_number(name: str) -> int | None:
    """The number in the name of a shard, its index, its catalog or its ledger."""
    match = _NUMBERED.fullmatch(name)
    return int(match[1]) if match else None


def is_small_file_of_a_build(name: str) -> bool:
    """Whether this is the name of a shard table, an inputs ledger or a copy of the rejects."""
    forms = rf"table-#\.index|{LEDGER_FOLDER}inputs-#\.ledger|{VERSIONS_FOLDER}#\.rejects"
    return re.fullmatch(forms.replace("#", "[0-9a-f]{16}"), name) is not None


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
