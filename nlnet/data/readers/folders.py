"""Images in class folders: {train,val,test}/<class>/* or <class>/*."""

import functools
import os
from collections.abc import Callable

import numpy as np

from nlnet.config import Config
from nlnet.data.decoding.images import count_channels, read_image
from nlnet.data.decoding.inspection import ImageInfo, inspect_all
from nlnet.data.readers import classes, listing
from nlnet.data.readers.splitting import is_held_out
from nlnet.data.source import Catalog, Examples
from nlnet.errors import UserError

_LAYOUT = "Put each class's images in a folder of its own"


class FileExamples(Examples):
    """The images of some class folders, listed when they are first needed."""

    def __init__(
        self, folders: dict[str, int], channels: int, keep: Callable[[str], bool] | None = None
    ) -> None:
        """`folders` gives each one's label; `keep` chooses among keys such as "cat/1.jpg"."""
        self._folders, self._channels, self._keep = folders, channels, keep

    @functools.cached_property
    def _listed(self) -> tuple[list[str], np.ndarray]:
        paths, counts = list[str](), []
        for folder in self._folders:
            found = listing.list_images(folder)
            if self._keep:
                start = len(folder) - len(os.path.basename(folder))
                found = [path for path in found if self._keep(path[start:].replace(os.sep, "/"))]
            paths += found
            counts.append(len(found))
        return paths, np.repeat(np.array(list(self._folders.values()), np.int32), counts)

    @property
    def paths(self) -> list[str]:
        return self._listed[0]

    @property
    def labels(self) -> np.ndarray:
        return self._listed[1]

    @functools.cached_property
    def infos(self) -> list[ImageInfo]:
        return inspect_all(self.paths)

    def __len__(self) -> int:
        return len(self.paths)

    def name(self, index: int) -> str:
        return self.paths[index]

    def image(self, index: int) -> np.ndarray:
        return read_image(self.paths[index], self._channels)

    def target(self, index: int) -> int:
        return int(self.labels[index])

    def check(self) -> None:
        _ = self.infos


def read_catalog(config: Config) -> Catalog:
    path, fraction = config.data.path, config.data.val_fraction
    split_folders = _split_folders(path) or {"train": path}
    found = _class_folders(split_folders["train"])
    if not found:
        raise UserError(f"There are no training images in {split_folders['train']}. {_LAYOUT}.")
    classes.check_count(len(found), split_folders["train"])
    names = tuple(sorted({classes.same_everywhere(name) for name in found}))
    channels = count_channels(listing.some_images(next(iter(found.values())), 30))

    splits: dict[str, Examples] = {}
    for split, folder in split_folders.items():
        if split == "test" and not _holds_classes(folder):
            continue  # Test images may come without their truth.
        if present := found if split == "train" else _class_folders(folder):
            splits[split] = FileExamples(_labelled(present, names, folder), channels)
    if "val" not in split_folders:
        labelled = _labelled(found, names, path)
        train = FileExamples(labelled, channels, lambda key: not is_held_out(key, fraction))
        val = FileExamples(labelled, channels, lambda key: is_held_out(key, fraction))
        if not train:
            raise UserError(
                f"Every image in {path} is held out for validation, so none is left to train on. "
                "Add more, or lower data.val_fraction."
            )
        splits |= {"train": train, "val": val} if val else {"train": train}
    return Catalog(names, channels, splits)


def read_unsplit(
    config: Config, path: str, class_names: tuple[str, ...], channels: int
) -> Examples:
    if split_folders := _split_folders(path):
        example = split_folders.get("val", split_folders["train"])
        raise UserError(f"{path} holds splits. Give one of them, such as {example}.")
    if not (found := _class_folders(path)):
        raise UserError(f"There are no images in {path}. {_LAYOUT}.")
    return FileExamples(_labelled(found, class_names, path), channels)


def _split_folders(path: str) -> dict[str, str]:
    """Empty for the unsplit form, where classes too may be called "train" or "valid"."""
    splits = listing.find_splits(path)
    others = set(listing.list_folders(path).values()) - set(splits.values())
    if not any(map(_holds_classes, splits.values())) and any(map(listing.any_image, others)):
        return {}
    if splits and "train" not in splits:
        raise UserError(f"{path} has a {' and a '.join(splits)} folder, but none named train.")
    return splits


def _holds_classes(folder: str) -> bool:
    return any(map(listing.any_image, listing.list_folders(folder).values()))


def _class_folders(folder: str) -> dict[str, str]:
    if stray := listing.any_image(folder, deep=False):
        raise UserError(f"{stray} is in no class folder. {_LAYOUT}, or remove it.")
    inner = listing.list_folders(folder)
    return {name: path for name, path in inner.items() if listing.any_image(path)}


def _labelled(found: dict[str, str], names: tuple[str, ...], where: str) -> dict[str, int]:
    return dict(zip(found.values(), classes.ids_by_name(found, names, where), strict=True))
