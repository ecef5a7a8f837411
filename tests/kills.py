"""Runs a build in a process of its own, and kills it at a chosen write."""

import multiprocessing
import os
import signal
from itertools import count

from helpers import Counting, build

from shardwriter.errors import ShardwriterError
from shardwriter.storage import open_store

# A fresh, light process for each attempt. Forking the test process would copy its threads' locks.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    ["helpers", "kills", "s3fs", "pytest", "shardwriter.building.build", "shardwriter.storage.remote"]
)


def killed_build(source, dest, moment, environment, options):
    """Dies by SIGKILL at the nth step that changes the destination, just before it or just after.

    The moment may also be the end of a file's name, or a tuple of those: it dies just before it writes such a file.
    """
    os.environ.update(environment)
    kind, steps = type(open_store(dest)), count()

    def deadly(method):
        def step(*arguments, **keywords):
            names = [one for one in arguments if isinstance(one, str)]
            if next(steps) == moment or (not isinstance(moment, int) and names[0].endswith(moment)):
                os.kill(os.getpid(), signal.SIGKILL)
            result = method(*arguments, **keywords)
            if next(steps) == moment:
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        return step

    kind.publish, kind.delete = deadly(kind.publish), deadly(kind.delete)
    try:
        build(source, dest, encoders=[Counting()], **options)
    except ShardwriterError:
        raise SystemExit(2) from None


def attempt(*arguments, target=killed_build):
    process = processes.Process(target=target, args=arguments)
    process.start()
    process.join()
    return process.exitcode


def kill(source, dest, moment, **options):
    assert attempt(source, dest, moment, {}, options) == -signal.SIGKILL
