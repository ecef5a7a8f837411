"""`shardwriter clean`: deletes older versions, and the files that only they need.

`clean` runs the command. `drop` chooses the versions that go, and `ours` tells which other files may be deleted.
"""

from shardwriter.commands.clean.clean import Cleanup, clean

__all__ = ["Cleanup", "clean"]
