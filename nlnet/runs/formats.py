"""The format number of stored runs, and migrations from each earlier one.

Format 2 added manifest.npz, model.keras, some entries of config.json, and a count of steps in each
checkpoint. A run of format 1 gets its manifest when it is next resumed.
"""

from typing import Any

from etils import epath

from nlnet.errors import UserError

FORMAT = 2


def check_format(version: int, path: epath.Path) -> None:
    if version > FORMAT:
        raise UserError(
            f"{path} has format {version}, and this nlnet reads up to {FORMAT}. Upgrade nlnet."
        )


def migrate_config(stored: dict[str, Any], path: epath.Path) -> dict[str, Any]:
    """The content of a config.json as today's format has it. Missing fields take their defaults."""
    version = stored.pop("format")
    check_format(version, path)
    if version < 2:
        stored |= {"training_digest": "", "validation_digest": "", "relative_data_path": ""}
        stored["replaced_settings"] = {}
        # These keep the split, the pixels and the mask ids that the run was trained with.
        stored["data"] |= {"stratify": False, "value_range": "dtype", "legacy_tiff": True}
        if "colors" in stored["data"]:
            stored["data"]["mask_encoding"] = "format1"
    return stored
