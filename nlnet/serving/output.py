"""The --out folder: ours alone, and changed only by a command that succeeds."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from etils import epath

from nlnet.data.readers.listing import is_clutter
from nlnet.errors import UserError
from nlnet.runs.storage import is_remote


class Output:
    """A folder that is new or empty, or that bears the mark of an earlier run of `command`."""

    def __init__(self, folder: epath.PathLike, command: str) -> None:
        self.folder = epath.Path(folder).expanduser()
        self._mark = self.folder / f".nlnet-{command}"
        if not self.folder.exists() or self._mark.exists():
            return
        if not self.folder.is_dir():
            raise UserError(f"{self.folder} is a file. Give a new or empty folder as --out.")
        if not all(is_clutter(entry.name) for entry in self.folder.iterdir()):
            raise UserError(
                f"{self.folder} holds files that nlnet {command} did not write. "
                "Give a new or empty folder as --out."
            )

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """A local folder to write into. Its files move into place if the block ends well."""
        remote = is_remote(self.folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        beside = None if remote else self.folder  # on one file system, a move is atomic
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=beside) as stage:
            yield Path(stage)
            self._mark.write_text("nlnet may replace the files in this folder.\n")
            for file in sorted(filter(Path.is_file, Path(stage).rglob("*"))):
                target = self.folder / file.relative_to(stage)
                target.parent.mkdir(parents=True, exist_ok=True)
                if remote:
                    epath.Path(file).copy(target, overwrite=True)
                else:
                    file.replace(target)
