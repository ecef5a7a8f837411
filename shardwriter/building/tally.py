"""The last check before a dataset is published: every input that was listed is accounted for."""

from collections import Counter
from collections.abc import Sequence

from shardwriter.building.inputs.listing import Listing
from shardwriter.building.pipeline.write import Committed
from shardwriter.building.planning.diff import Comparison
from shardwriter.building.stored.ledger import Ledger
from shardwriter.errors import BuildError
from shardwriter.format.sample import string_code


def check_tally(
    listing: Listing, comparison: Comparison, committed: Sequence[Committed], ledgers: Sequence[Ledger]
) -> None:
    """`committed` are the shards that this run filled, and `ledgers` those of all that are to be published."""
    written: Counter[int] = Counter()
    for shard in committed:
        written.update(shard.sources)
    written.subtract(comparison.survivors_by_source())
    rejects = Counter(reject.source for shard in committed for reject in shard.rejects)
    for source in listing.sources:
        name = source.name
        samples = comparison.kept_inputs[name] + written[string_code(name)]
        listed, left_out = listing.listed[name], listing.left_out[name]
        if listed != samples + rejects[name] + left_out:
            raise _fault(
                f"{name} listed {listed:,} inputs, but gave {samples:,} samples and {rejects[name]:,} rejects, "
                f"with {left_out:,} left out"
            )
    expected = comparison.kept_count() + sum(written[string_code(source.name)] for source in listing.sources)
    if (stored := sum(ledger.samples for ledger in ledgers)) != expected:
        raise _fault(f"the shards hold {stored:,} samples instead of {expected:,}")


def _fault(what: str) -> BuildError:
    return BuildError(f"{what}, so nothing was published; this is a fault in shardwriter or in a custom source")
