"""Opens a stored run's data, with each example in the split that the run gave it."""

import logging

from nlnet import data
from nlnet.config import Config
from nlnet.errors import UserError
from nlnet.runs import Run, storage
from nlnet.runs.run import MANIFEST

logger = logging.getLogger(__name__)


def open_run_data(run: Run, config: Config, training: bool) -> data.Source:
    """`config` is the run's, perhaps with a new data.path. Logs how the files have changed."""
    if config.data.path and not storage.as_path(config.data.path).exists():
        raise UserError(
            f"There is no folder or file {config.data.path}. "
            "If the run's data has moved, give its new place as --config.data.path."
        )
    metadata, manifest = run.metadata, _read_manifest(run)
    source = data.open_source(
        config, manifest, metadata.class_names, channels=metadata.channels, training=training
    )
    if source.changes:
        logger.warning("%s", source.changes)
    elif manifest is None and (count := len(source.splits["train"])) != metadata.train_examples:
        change = f"{count:,} training examples, and the run had {metadata.train_examples:,}"
        if config.data.path != Run.open(run.path).config.data.path:
            raise UserError(f"{config.data.path} is not this run's data: it has {change}.")
        logger.warning(
            "The data has changed: it has %s. This run predates records of the split, so files "
            "that were renamed may have changed sides.",
            change,
        )
    return source


def _read_manifest(run: Run) -> data.Manifest | None:
    path = run.path / MANIFEST
    if not path.exists():
        if run.metadata.validation_digest:
            raise UserError(f"{path} is missing. Put it back: it tells training from validation.")
        return None
    try:
        return data.Manifest.from_bytes(path.read_bytes())
    except UserError as error:
        raise UserError(f"Cannot read {path}: {error}") from error
