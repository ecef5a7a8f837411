"""Takes a table's captions along when an update changes the prefix or the variants.

Such an update changes the captions in the shards, but it is no edit of a sidecar that should win over the table. So the
table's captions lose what the old edit gave them, and get what the new one gives.
"""

from shardwriter.format.caption_edits import CaptionEdit, edits_of_rows, tags_of
from shardwriter.format.dataset import StoredDataset


class EditedShard:
    """The captions that a shard itself holds, and the edit that each sample's have had."""

    def __init__(self, dataset: StoredDataset, shard: int) -> None:
        values = dataset.without_columns().values(shard, ["key", "captions"])
        self.keys, self.captions = values["key"], values["captions"]
        self.edits = edits_of_rows(dataset, shard, self.captions)

    def origin(self, row: int) -> tuple[CaptionEdit, str]:
        """All that a row's prefix and variants depend on. A renamed file has another key, and so other variants."""
        return self.edits[row], self.keys[row]


def edited_anew(
    replaced: list[str] | None, old: EditedShard, old_row: int, new: EditedShard, new_row: int
) -> list[str] | None:
    """`replaced` is from the column. None if the sample's own captions differ in more than their edits."""
    old_edit, new_edit = old.edits[old_row], new.edits[new_row]
    both = [new_edit, old_edit, new_edit]  # A sidecar may itself start with either prefix.
    if replaced is None or _bare(old.captions[old_row], both) != _bare(new.captions[new_row], both):
        return None
    return new_edit.apply(old_edit.undo(replaced), new.keys[new_row])


def _bare(captions: list[str], edits: list[CaptionEdit]) -> set[tuple[str, ...]]:
    for edit in edits:
        captions = edit.undo(captions)
    return {tuple(sorted(tags_of(caption))) for caption in captions}
