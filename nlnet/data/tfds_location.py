"""What a config tells of a TFDS data set, without importing TFDS."""

import os

from nlnet.config import Config
from nlnet.runs.storage import as_path

_CLASS_COUNTS = {"cifar10": 10, "imagenet2012": 1000}


def uses_tfds(config: Config) -> bool:
    data = config.data
    if data.source != "auto" or not data.tfds_name:
        return data.source == "tfds"
    if not data.path:
        return True
    path = as_path(data.path)
    return (path / "downloads").is_dir() or (path / _folder_name(config)).is_dir()


def is_prepared(config: Config) -> bool:
    root = config.data.path or os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")
    folder = as_path(root) / _folder_name(config)
    return folder.is_dir() and any("dataset_info.json" in files for _, _, files in folder.walk())


def known_class_count(config: Config) -> int | None:
    """Of the sets that the built-in configs name, so that `summary` downloads nothing."""
    return _CLASS_COUNTS.get(_folder_name(config))


def _folder_name(config: Config) -> str:
    return config.data.tfds_name.split(":")[0].split("/")[0]
