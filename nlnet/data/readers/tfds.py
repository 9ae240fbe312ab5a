"""Finds or prepares a TensorFlow Datasets data set, and works out what its records hold."""

import contextlib
import dataclasses
import functools
import io
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from google.protobuf.message import DecodeError

from nlnet.config import Config
from nlnet.data import ranges
from nlnet.data.decoding.images import naming_errors, read_values
from nlnet.data.decoding.mask_files import read_mask
from nlnet.data.decoding.masks import BINARY_KINDS, MaskEncoding
from nlnet.data.loaders.record_loader import Features, MaskRecordSplit, RecordSplit
from nlnet.data.loaders.records import FileRange, Records
from nlnet.data.loaders.settings import LoaderSettings
from nlnet.data.preprocess import ValueRange
from nlnet.data.readers import classes
from nlnet.data.source import Source
from nlnet.data.tables.mask_options import MaskOptions, numbered
from nlnet.data.tables.mask_scan import MaskScan, MaskSummary
from nlnet.errors import UserError

_IMAGENET_ARCHIVES = ("ILSVRC2012_img_train.tar", "ILSVRC2012_img_val.tar")
# TFDS does not say what a mask's values mean: the first that is stored, and their names.
_MASK_IDS = {"oxford_iiit_pet": (1, ("pet", "background", "border"))}


def open_tfds(config: Config) -> Source:
    """Opens `data.tfds_name`, which is downloaded and prepared first if need be."""
    builder = _prepared_builder(config.data.tfds_name, config.data.path)
    info = builder.info
    if info.file_format not in (None, tfds.core.FileFormat.TFRECORD):
        raise UserError(f"{builder.data_dir} is in {info.file_format.value} files, not tfrecord.")
    settings = LoaderSettings.from_config(config, channels=3)
    image = _feature(info, tfds.features.Image, "image")
    create_split: Callable[..., RecordSplit] = RecordSplit
    found: dict[str, Any] = {}
    if settings.has_masks:
        target = _feature(info, tfds.features.Image, "segmentation_mask", taken=image)
        options = MaskOptions.from_config(config)
        first_id, known = _MASK_IDS.get(info.name, (0, ()))
        names = options.class_names(known)
        encoding = _mask_encoding(info, target, options, len(names))
        names, found = names or numbered(encoding.num_classes), options.settings(encoding)
        create_split = functools.partial(MaskRecordSplit, encoding=encoding, first_id=first_id)
    else:
        target = _feature(info, tfds.features.ClassLabel, "label")
        classes.check_count(info.features[target].num_classes or 0, info.name)
        names = tuple(info.features[target].names)
    specs = _split_specs(info, config.data.val_fraction)
    records = {name: _records(info, spec) for name, spec in specs.items()}
    dtype, size = info.features[image].np_dtype, info.features[image].shape[:2]
    value_range = config.data.value_range or _measure(records["train"], image, dtype)
    features = Features(image, target, size, value_range, dtype == np.float32)
    splits = {
        name: create_split(f"{info.name}'s {name} split", each, features, settings)
        for name, each in records.items()
    }
    return Source(names, 3, splits, settings=found | {"data.value_range": value_range})


def _records(info: Any, spec: str) -> Records:
    whole, files = info.splits[spec.partition("[")[0]], info.splits[spec].file_instructions
    parts = [FileRange(str(file.filename), file.skip, file.take) for file in files]
    return Records(parts, whole.num_bytes // whole.num_examples + 1)


def _measure(records: Records, key: str, dtype: Any) -> ValueRange:
    """The value range of the first records, which are in the order of a hash."""
    samples = {}
    with contextlib.suppress(OSError, DecodeError):  # Damage is reported when the split is read.
        for number, record in enumerate(records.first(ranges.MAX_IMAGES * (dtype != np.uint8))):
            name = f"Record {number} of {records.ranges[0].path}"
            values = read_values(name, io.BytesIO(_feature_bytes(record, key)))
            if dtype == np.float32:
                values = values._replace(bands=values.bands.view(np.float32))
            samples[name] = values.sample(3)
    return ranges.choose(samples)


def _prepared_builder(name: str, path: str) -> Any:
    if not name:
        raise UserError("The source tfds needs data.tfds_name, such as cifar10.")
    try:
        builder = tfds.builder(name, data_dir=path or None)
        if not builder.is_prepared():
            _check_archives(builder)
            builder.download_and_prepare()
    except UserError:
        raise
    except tfds.core.DatasetNotFoundError as error:
        raise UserError(
            f"TFDS knows no data set {name}, and none of that name is prepared in "
            f"{path or 'its default directory'}. Check data.tfds_name and data.path."
        ) from error
    except Exception as error:  # Each data set's builder is a program of its own.
        cause = " ".join(str(error).split())[:400]
        raise UserError(
            f"TFDS could not download and prepare {name}: {cause}\n"
            "For a copy that you already have, set data.path."
        ) from error
    return builder


def _check_archives(builder: Any) -> None:
    folder = builder.data_dir_root / "downloads" / "manual"
    if builder.name == "imagenet2012" and not all(
        (folder / n).exists() for n in _IMAGENET_ARCHIVES
    ):
        raise UserError(
            f"ImageNet has to be downloaded by hand. Get {' and '.join(_IMAGENET_ARCHIVES)} from "
            f"https://image-net.org/download-images and put them in {folder}. "
            "Or set data.path to a prepared TFDS directory or to class folders."
        )


def _split_specs(info: Any, val_fraction: float) -> dict[str, str]:
    """TFDS stores records in the order of a hash, so the end of a split is a fair sample."""
    present = {str(name) for name, split in info.splits.items() if split.num_examples}
    if "train" not in present:
        raise UserError(f"{info.name} has no train split, only: {', '.join(sorted(present))}.")
    specs = {"train": "train"}
    count = info.splits["train"].num_examples
    if own := present & {"validation", "valid", "val"}:
        specs["val"] = max(own)
    elif held_out := int(count * val_fraction):
        specs = {"train": f"train[:{count - held_out}]", "val": f"train[{count - held_out}:]"}
    return specs | ({"test": "test"} if "test" in present else {})


def _mask_encoding(info: Any, key: str, options: MaskOptions, count: int) -> MaskEncoding:
    """The encoding, by the rules of folders. The graph decodes ids, and black and white."""
    has_clear_palette = False

    def summaries() -> Iterator[tuple[str, MaskSummary]]:
        nonlocal has_clear_palette
        for split, details in info.splits.items():
            name = f"one in {info.name}'s {split} split"
            if not details.num_examples:
                continue
            with naming_errors(f"{info.name}'s {split} split"):
                for record in _records(info, str(split)).first(details.num_examples):
                    mask = read_mask(name, io.BytesIO(_feature_bytes(record, key)))
                    has_clear_palette |= mask.palette is not None and mask.palette.shape[-1] == 4
                    yield split, MaskSummary.of(name, mask, options.ignore_label)

    if info.name in _MASK_IDS:
        options = dataclasses.replace(options, kind=options.kind or "ids")
    encoding = options.encoding(count, lambda: MaskScan(summaries()))
    if encoding.kind in ("colors", "alpha") or (
        encoding.kind in BINARY_KINDS and has_clear_palette
    ):
        raise UserError(
            f"The masks of {info.name} show their classes by colour or transparency, which records "
            "cannot. Prepare the data set again with ids as grey values, or train from folders."
        )
    if encoding.kind == "palette":
        return dataclasses.replace(encoding, kind="ids", colors=())
    return encoding


def _feature_bytes(record: bytes, key: str) -> bytes:
    return tf.train.Example.FromString(record).features.feature[key].bytes_list.value[0]


def _feature(info: Any, kind: type, usual: str, taken: str = "") -> str:
    """The feature of this kind that has the usual name, is supervised, or is the only one."""
    keys = [key for key, each in info.features.items() if isinstance(each, kind) and key != taken]
    preferred = [key for key in (usual, *(info.supervised_keys or ())) if key in keys]
    if not preferred and len(keys) != 1:
        raise UserError(
            f"{info.name} needs one {kind.__name__} feature as its {usual}. "
            f"It has: {', '.join(info.features.keys())}."
        )
    return (preferred or keys)[0]
