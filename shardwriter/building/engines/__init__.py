"""Where the pipeline runs: in this process, or on Ray."""

from shardwriter.building.engines.local import Engine, LocalEngine


def engine_for(on_ray: bool) -> Engine:
    if not on_ray:
        return LocalEngine()
    from shardwriter.building.engines.ray import RayEngine

    return RayEngine()
