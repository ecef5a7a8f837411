"""Runs a command in a process of its own, and kills it at a chosen write."""

import multiprocessing
import os
import signal
from itertools import count

from helpers import Counting, build

import shardwriter
from shardwriter.errors import ShardwriterError
from shardwriter.storage import open_store

# A fresh, light process for each attempt. Forking the test process would copy its threads' locks.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    ["helpers", "kills", "s3fs", "pytest", "shardwriter.building.build", "shardwriter.storage.remote"]
)


def die_at(moment, dest):
    """From now on, this process dies by SIGKILL at the nth step that changes a store, just before it or just after.

    The moment may also be the end of a file's name, or a tuple of those: it dies just before it writes such a file.
    """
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

    kind.publish, kind.delete, kind.copy = deadly(kind.publish), deadly(kind.delete), deadly(kind.copy)


def killed_command(command, dataset, moment, environment, arguments, options):
    os.environ.update(environment)
    die_at(moment, dataset)
    try:
        getattr(shardwriter, command)(dataset, *arguments, **options)
    except ShardwriterError:
        raise SystemExit(2) from None


def killed_build(source, dest, moment, environment, options):
    os.environ.update(environment)
    die_at(moment, dest)
    try:
        build(source, dest, encoders=[Counting()], **options)
    except ShardwriterError:
        raise SystemExit(2) from None


def attempt(*arguments, target=killed_build):
    process = processes.Process(target=target, args=arguments)
    process.start()
    process.join()
    return process.exitcode


def attempt_command(command, dataset, moment, *arguments, **options):
    """Runs a function of `shardwriter` on a dataset. Gives 0 if it ended before that moment came."""
    return attempt(command, dataset, moment, dict(os.environ), arguments, options, target=killed_command)


def kill(source, dest, moment, **options):
    assert attempt(source, dest, moment, {}, options) == -signal.SIGKILL
