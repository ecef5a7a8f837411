"""The error that says which sample of a batch is unusable, so that another can take its place."""

from shardwriter.errors import DamagedError


class DamagedSample(DamagedError):
    def __init__(self, message: str, place: int, key: str) -> None:
        super().__init__(message, place, key)
        self.place, self.key = place, key

    def __str__(self) -> str:
        return str(self.args[0])
