"""One partition's chunks, as they stay on a worker between passes."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import psutil
from dask.utils import SerializableLock

from sparselmm.engine.chunks import ChunksInMemory
from sparselmm.linalg.resources import memory_limit

_ROOM = 0.5  # of a worker's memory limit. Dask starts to spill at 0.7, and reading a partition needs some too


@dataclass(frozen=True)
class PartitionCounts:
    """The numbers of a partition's used rows, of its levels, and of the independent blocks of its V."""

    rows: int = 0
    levels: Counter[str] = field(default_factory=Counter)  # of each group
    components: int = 0


class Partition:
    """The chunks of one partition's used rows, with a lock for the passes over them."""

    def __init__(self, chunks: ChunksInMemory | None, counts: PartitionCounts) -> None:
        self._chunks = chunks  # None where no row is used
        self.counts = counts
        self._lock = SerializableLock()  # chunks remember their factors, and two passes may run at once
        self._size = 0

    def __sizeof__(self) -> int:
        """By which Dask knows not to move it lightly, and when to spill it."""
        return self._size

    def lean(self) -> "Partition":
        """Drop the rows of the chunks that iterate on sufficient statistics, and measure the size of what is left."""
        if self._chunks:
            for chunk in self._chunks.members:
                chunk.shed_rows()
        buffers: list[Any] = []  # this protocol hands over the arrays without copying them
        pickled = cloudpickle.dumps(self._chunks, protocol=5, buffer_callback=buffers.append)
        self._size = len(pickled) + sum(buffer.raw().nbytes for buffer in buffers)
        return self

    def run(self, function: Callable[[ChunksInMemory], Any]) -> Any:
        if self._chunks is None:
            return None
        with self._lock:
            try:
                return function(self._chunks)
            finally:
                if _is_crowded():
                    for chunk in self._chunks.members:
                        chunk.forget()


def _is_crowded() -> bool:
    """Whether this process should rather compute factors again than keep them."""
    from distributed import get_worker

    try:
        limit = get_worker().memory_manager.memory_limit
    except ValueError:  # another scheduler
        limit = None
    allowed = _ROOM * limit if limit else memory_limit()
    return bool(psutil.Process().memory_info().rss > allowed)
