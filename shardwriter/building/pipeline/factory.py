"""Puts a pipeline together for some jobs, from what the earlier steps of a build have settled."""

from collections.abc import Iterator
from functools import partial

from shardwriter.building.context import Context
from shardwriter.building.inputs.job import Job
from shardwriter.building.pipeline.companions import OwnMembers
from shardwriter.building.pipeline.prepare import Preparer
from shardwriter.building.pipeline.probe import layout_for, load_first
from shardwriter.building.pipeline.stages import Pipeline, reader_count
from shardwriter.building.stored.ledger import Layout
from shardwriter.building.stored.samples import StoredSamples
from shardwriter.errors import OptionError
from shardwriter.parallel import drained, map_on_threads


def set_up_pipeline(context: Context, layout: Layout | None, jobs: Iterator[Job]) -> tuple[Pipeline, Iterator[Job]]:
    """The pipeline, and the jobs as it is to get them. Without a `layout`, the first of the jobs settle one."""
    request, inputs, encoders, stored = context.request, context.inputs, context.encoders, context.stored
    options = request.options
    readers = reader_count(inputs.remote, options.workers)
    own_members = {one.name: OwnMembers.of(one.options, one.options) for one in inputs.sources.given}
    if layout is None:
        first = load_first(jobs, readers)
        layout = layout_for(
            first,
            options,
            own_members,
            encoders,
            inputs.metadata_types,
            inputs.geometry.resolutions,
            inputs.has_references,
        )
        jobs = drained(first, jobs)
    if layout.image_member is None and not layout.encoded_members and not layout.own_members:
        raise OptionError("--image-format none leaves nothing to train on: add --vae or --clip")

    # Looking for a stored sample reads each input here, ahead of the pipeline, so it is done only where it can pay.
    if (options.update and len(stored)) or not stored.is_current.all():
        jobs = map_on_threads(partial(_with_reusable, stored), jobs, readers)

    preparer = Preparer(
        geometry=inputs.geometry,
        layout=layout,
        recipe=stored.recipe,
        options={one.name: one.options for one in inputs.sources.given},
        own_members=own_members,
        masks_from_alpha=options.mask == "alpha",
        encoders=encoders,
        users_encoders=frozenset(encoder.name for encoder in options.encoders),
        removals=inputs.removals or None,
        caption_edits=inputs.caption_edits,
    )
    returns_rows = request.old is not None
    return Pipeline(request.store, preparer, options, options.workers, inputs.remote, returns_rows), jobs


def _with_reusable(stored: StoredSamples, job: Job) -> Job:
    job = job.preloaded()
    return job._replace(reusable=stored.with_image(job.image_digest(), job.key))
