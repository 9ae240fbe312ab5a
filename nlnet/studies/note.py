"""sweep.json, in which a sweep records what a run's config does not say."""

import dataclasses
import json

from etils import epath

from nlnet.errors import UserError
from nlnet.runs import storage

NOTE, LOG = "sweep.json", "train.log"


@dataclasses.dataclass(frozen=True)
class Note:
    variant: str = ""
    position: int = 0  # the variant's index in its study
    shared_machine: bool = False  # it ran beside other jobs at some time, so its speed is unknown
    completed: bool | str = False  # its last start ended well; format 1 has a digest for True

    @classmethod
    def read(cls, folder: epath.Path) -> "Note":
        path = folder / NOTE
        try:
            return cls(**json.loads(path.read_text())) if path.exists() else cls()
        except (ValueError, TypeError) as error:
            raise UserError(f"{path} is damaged or not nlnet's ({error}). Remove it.") from error

    def write(self, folder: epath.Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        with storage.replacing(folder / NOTE) as file:
            file.write(json.dumps(dataclasses.asdict(self)).encode() + b"\n")
