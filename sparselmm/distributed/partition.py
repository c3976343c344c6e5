"""One partition's parts, as they stay on a worker between passes."""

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
class Census:
    rows: int = 0
    levels: Counter[str] = field(default_factory=Counter)  # of each group
    components: int = 0


class Partition:
    def __init__(self, chunks: ChunksInMemory | None, census: Census) -> None:
        self._chunks, self.census = chunks, census  # no source where no row is used
        self._lock = SerializableLock()  # parts remember their factors, and two passes may run at once
        self._size = 0

    def __sizeof__(self) -> int:
        """By which Dask knows not to move it lightly, and when to spill it."""
        return self._size

    def lean(self) -> "Partition":
        """Without the rows of the parts that iterate on cross-products."""
        for chunk in self._chunks.members if self._chunks else ():
            chunk.shed_rows()
        buffers: list[Any] = []
        self._size = len(cloudpickle.dumps(self._chunks, 5, buffers.append)) + sum(one.raw().nbytes for one in buffers)
        return self

    def run(self, function: Callable[[ChunksInMemory], Any]) -> Any:
        if self._chunks is None:
            return None
        with self._lock:
            try:
                return function(self._chunks)
            finally:
                for chunk in self._chunks.members if _is_crowded() else ():
                    chunk.forget()


def _is_crowded() -> bool:
    """Whether this process should rather compute factors again than keep them."""
    from distributed import get_worker

    try:
        limit = get_worker().memory_manager.memory_limit
    except ValueError:  # another scheduler
        limit = None
    return bool(psutil.Process().memory_info().rss > (_ROOM * limit if limit else memory_limit()))
