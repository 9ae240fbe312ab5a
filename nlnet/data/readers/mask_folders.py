"""Images and masks in folders side by side, with the splits one level above or below."""

from nlnet.data.readers.listing import any_image, find_splits, is_folder, list_folders
from nlnet.data.readers.pairing import pair_folders, subfolder
from nlnet.data.tables.base import Reader, ReadOptions
from nlnet.data.tables.masks import MaskTable
from nlnet.errors import UserError

_IMAGE_FOLDERS = ("images", "image", "imgs", "img")
_MASK_FOLDERS = ("masks", "mask", "labels", "annotations", "gt")


def read(path: str, options: ReadOptions) -> MaskTable:
    if options.unsplit:
        folders = {"val": _images_and_masks(path, options)}
    else:
        folders = _folders_by_split(path, options)
    splits = {split: pair_folders(*both, options.faults) for split, both in folders.items()}
    return MaskTable(splits, options)


def has_image_folder(path: str) -> bool:
    return bool(subfolder(path, *_IMAGE_FOLDERS))


def _folders_by_split(path: str, options: ReadOptions) -> dict[str, tuple[str, str]]:
    splits = {"train": path} | find_splits(path)
    if "test" in splits and not subfolder(splits["test"], *_MASK_FOLDERS):
        del splits["test"]  # Such images are there to be predicted.
    if len(splits) == 1 and all(both := _images_and_masks(splits["train"], options)):
        images, masks = map(find_splits, both)  # as in images/train and masks/train
        if "train" in images and "train" in masks:
            if ("val" in images) != ("val" in masks) and not options.resuming:
                raise UserError(f"Only one of {both[0]} and {both[1]} has a validation folder.")
            return {split: (images[split], masks[split]) for split in images if split in masks}
    return {
        split: ("", "") if _is_empty(folder) else _images_and_masks(folder, options)
        for split, folder in splits.items()
    }


def _is_empty(folder: str) -> bool:
    return not list_folders(folder) and not any_image(folder)


def _images_and_masks(folder: str, options: ReadOptions) -> tuple[str, str]:
    images, masks = subfolder(folder, *_IMAGE_FOLDERS), subfolder(folder, *_MASK_FOLDERS)
    if not (images and masks) and not options.resuming:
        raise UserError(
            f"{folder} has no {'masks' if images else 'images'} folder. Segmentation data is "
            "images/ and masks/ side by side; for training, they may be inside train/ and val/."
        )
    return images, masks


READER = Reader(read, accepts=is_folder)
