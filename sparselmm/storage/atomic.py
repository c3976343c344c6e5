"""A path holds either the old file or store, or all of the new one, whenever the writing stops."""

import ctypes
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

_WORKING_DIRECTORY, _EXCHANGE = -100, 2  # Linux's AT_FDCWD and RENAME_EXCHANGE


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` if the block ends well."""
    with TemporaryDirectory(prefix=".saving-", dir=path.parent) as directory:
        draft = Path(directory) / path.name
        yield draft
        for file in filter(Path.is_file, [draft, *draft.rglob("*")]):
            with file.open("rb+") as opened:
                os.fsync(opened.fileno())
        if path.exists() and path.is_dir() == draft.is_dir():
            shutil.copymode(path, draft)
        if not path.exists() or (path.is_file() and draft.is_file()):
            draft.replace(path)
        elif not _exchanged(draft, path):
            _replace_in_steps(draft, path, path.with_name(f"{path.stem}{Path(directory).name}{path.suffix}"))


def _exchanged(first: Path, second: Path) -> bool:
    """A directory cannot be renamed over another, but on most of Linux's file systems the two can trade places."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    paths = _WORKING_DIRECTORY, os.fsencode(first), _WORKING_DIRECTORY, os.fsencode(second)
    return rename is not None and rename(*paths, _EXCHANGE) == 0


def _replace_in_steps(draft: Path, path: Path, aside: Path) -> None:
    """If the process dies between the steps, the old store is still there under the name `aside`."""
    path.rename(aside)
    try:
        draft.rename(path)
    except BaseException:
        aside.rename(path)
        raise
    aside.rename(draft)  # to go with the temporary directory
