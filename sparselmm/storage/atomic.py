"""A new file or store takes the place of the old one only when all of it is written."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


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
        else:
            aside = path.with_name(f"{path.stem}{Path(directory).name}{path.suffix}")
            _replace_in_steps(draft, path, aside)


def _replace_in_steps(draft: Path, path: Path, aside: Path) -> None:
    """A directory cannot be renamed over another. If the process dies between the steps, the old one is at `aside`."""
    path.rename(aside)
    try:
        draft.rename(path)
    except BaseException:
        aside.rename(path)
        raise
    aside.rename(draft)  # to go with the temporary directory
