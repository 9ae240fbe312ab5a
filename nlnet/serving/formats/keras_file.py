"""A `.keras` file: the network alone, from preprocessed pixels to logits."""

from pathlib import Path

from nlnet.models import save_network
from nlnet.serving.formats.exportable import Exportable


def write(exportable: Exportable, path: Path) -> None:
    save_network(exportable.model, path)
