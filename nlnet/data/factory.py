"""From a config to its data set."""

from collections.abc import Mapping, Sequence
from types import ModuleType

from etils import epath

from nlnet.config import Config
from nlnet.data.loaders.cache import Cache
from nlnet.data.loaders.python_loader import ExampleSplit
from nlnet.data.manifest import Manifest
from nlnet.data.readers import arrays, folders, generated, segmentation
from nlnet.data.source import Catalog, Examples, Source, Split
from nlnet.errors import UserError
from nlnet.support.extras import is_installed

_GENERATED_CACHE_GB = 2.0


def open_source(
    config: Config, manifest: Manifest | None = None, class_names: Sequence[str] | None = None
) -> Source:
    """Runs no TensorFlow operation, so it may precede the set-up of devices."""
    if not uses_tfds(config):
        catalog = read_catalog(config)
        splits = _batched(catalog.splits, config, catalog.channels)
        return Source(catalog.class_names, catalog.channels, splits)
    if not is_installed("tensorflow"):
        raise UserError(
            "A TFDS data set needs TensorFlow, which is not installed. "
            "Install it, or set data.path to folders or an .npz file."
        )
    _refuse_folder_settings(config, "TFDS")
    from nlnet.data.readers.tfds import open_tfds

    return open_tfds(config)


def open_evaluation(
    config: Config, path: str, class_names: tuple[str, ...], channels: int
) -> Split:
    """All of an unsplit folder or .npz file, with the ids that these classes have."""
    examples = _reader(config, str(path)).read_unsplit(config, str(path), class_names, channels)
    return _batched({"all": examples}, config, channels)["all"]


def read_catalog(config: Config) -> Catalog:
    """The examples of any source but TFDS, before their files are checked."""
    if uses_tfds(config):
        raise UserError("This takes folders or an .npz file as data.path, and no TFDS data set.")
    if config.data.source in generated.GENERATED:
        _refuse_folder_settings(config, "a generated set")
        return generated.read_catalog(config)
    if not config.data.path:
        raise UserError("Say where the data is, with --config.data.path=FOLDER.")
    if config.data.source != "auto":
        return segmentation.read_catalog(config)
    return _reader(config, config.data.path).read_catalog(config)


def describe(config: Config) -> tuple[int | None, int]:
    """The number of classes, if it can be known, and of channels."""
    try:
        source = open_source(config)
    except UserError:
        return None, 3
    return len(source.class_names), source.channels


def uses_tfds(config: Config) -> bool:
    data = config.data
    if data.source != "auto" or not data.tfds_name:
        return data.source == "tfds"
    if not data.path:
        return True
    path, name = epath.Path(data.path), data.tfds_name.split(":")[0].split("/")[0]
    return (path / "downloads").is_dir() or (path / name).is_dir()


def _reader(config: Config, path: str) -> ModuleType:
    if not epath.Path(path).exists():
        raise UserError(f"There is no folder or file {path}. Check the path.")
    if not epath.Path(path).is_dir():
        _refuse_folder_settings(config, "arrays")
        return arrays
    return folders if config.task == "classification" else segmentation


def _refuse_folder_settings(config: Config, source: str) -> None:
    if config.data.get("colors") or config.data.get("tile_size"):
        raise UserError(f"data.colors and data.tile_size do not apply to {source}. Use folders.")


def _batched(splits: Mapping[str, Examples], config: Config, channels: int) -> dict[str, Split]:
    is_generated = config.data.source in generated.GENERATED
    cache = Cache(config.data.cache_gb or (_GENERATED_CACHE_GB if is_generated else 0))

    def split_of(examples: Examples) -> Split:
        if isinstance(examples, folders.FileExamples) and is_installed("tensorflow"):
            from nlnet.data.loaders.file_loader import FileSplit

            return FileSplit(examples, config, channels)
        return ExampleSplit(examples, config, channels, cache)

    return {name: split_of(examples) for name, examples in splits.items()}
