"""Picks the loader for each split."""

from collections.abc import Mapping

from nlnet.config import Config
from nlnet.data.loaders.cache import Cache
from nlnet.data.loaders.python_loader import ExampleSplit
from nlnet.data.readers import folders, generated
from nlnet.data.source import Examples, Split
from nlnet.support.extras import is_installed

_GENERATED_CACHE_GB = 2.0


def create_loaders(
    examples_by_split: Mapping[str, Examples], config: Config, channels: int
) -> dict[str, Split]:
    """Wraps each split's examples in a loader. Reads no file and runs no TensorFlow operation."""
    is_generated = config.data.source in generated.GENERATED
    cache = Cache(config.data.cache_gb or (_GENERATED_CACHE_GB if is_generated else 0))

    def loader(examples: Examples) -> Split:
        if isinstance(examples, folders.FileExamples) and is_installed("tensorflow"):
            from nlnet.data.loaders.file_loader import FileSplit

            return FileSplit(examples, config, channels)
        return ExampleSplit(examples, config, channels, cache)

    return {name: loader(examples) for name, examples in examples_by_split.items()}
