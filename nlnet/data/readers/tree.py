"""The folders that hold some files, as a tree."""

import dataclasses
from collections.abc import Iterable, Iterator


@dataclasses.dataclass(eq=False)
class Folder:
    """A folder that holds a file at some depth. All paths are relative to the tree's top."""

    path: str = ""  # empty, or ending in a slash
    files: list[str] = dataclasses.field(default_factory=list)  # directly inside
    folders: dict[str, "Folder"] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, names: Iterable[str]) -> "Folder":
        top = cls()
        for name in names:
            folder = top
            for part in name.split("/")[:-1]:
                if part not in folder.folders:
                    folder.folders[part] = cls(f"{folder.path}{part}/")
                folder = folder.folders[part]
            folder.files.append(name)
        return top

    def walk(self) -> Iterator["Folder"]:
        """This folder and all below it, level by level."""
        level = [self]
        while level:
            yield from level
            level = [inner for folder in level for inner in folder.folders.values()]

    def all_files(self) -> list[str]:
        return sorted(name for folder in self.walk() for name in folder.files)
