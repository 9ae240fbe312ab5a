"""Tells users' own networks apart, which the runs' configs cannot."""

import hashlib
import json
import re
import zipfile
from typing import Any

from nlnet.errors import UserError
from nlnet.runs import Run
from nlnet.runs.run import NETWORK

# Keras numbers layers as they are made, so these differ between two builds of one network.
_NOT_ARCHITECTURE = {"name", "shared_object_id", "seed", "compile_config"}
_NAME = re.compile(r'"name": ("[^"]*")')
_REFERENCE = re.compile(r'\[("[^"]*"),(?= \d+, \d+\])')  # [layer, call, output]


def network_name(run: Run) -> str:
    """Returns `model.name`, or `model.file` with a digest of its layers and their settings."""
    if not run.config.model.file:
        return run.config.model.name
    path = run.path / NETWORK
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            text = archive.read("config.json").decode()
        # Connections refer to layers by name, so each name gives way to its position.
        positions = {name: n for n, name in enumerate(dict.fromkeys(_NAME.findall(text)))}
        text = _REFERENCE.sub(lambda match: f"[{positions.get(match[1], match[1])},", text)
        layers = json.loads(text, object_hook=_architecture)
    except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is missing or damaged ({error!r}).") from error
    digest = hashlib.sha256(json.dumps(layers, sort_keys=True).encode()).hexdigest()
    return f"{run.config.model.file} #{digest[:6]}"


def _architecture(entry: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entry.items() if key not in _NOT_ARCHITECTURE}
