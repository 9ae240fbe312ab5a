"""Reads a path as data.source says."""

import dataclasses

from nlnet.data.readers import (
    carla,
    covid_ct,
    detection,
    inria,
    landcoverai,
    listing,
    mask_folders,
    voc,
)
from nlnet.data.tables.base import Faults, Reader, ReadOptions, Table
from nlnet.errors import UserError
from nlnet.runs.storage import as_path

_AUTO = Reader(detection.read)
_NAMED = {
    "voc": voc.READER,
    "carla": carla.READER,
    "inria": inria.READER,
    "landcoverai": landcoverai.READER,
    "covid_ct": covid_ct.READER,
}


def reader(source: str) -> Reader:
    return _NAMED.get(source, _AUTO)


def read(source: str, options: ReadOptions) -> Table:
    """Reads the data of a run, which is at `options.root`."""
    layout, chosen = options.layout, reader(source)
    if chosen is _AUTO:
        _check_path(options)
    elif chosen.tile_size not in (None, options.masks and options.masks.tile_size):
        raise UserError(f"The source {source} needs data.tile_size={chosen.tile_size}.")
    elif layout.images or layout.masks or layout.labels:
        raise UserError(
            f"The source {source} has its own layout. To use data.images, data.masks or "
            "data.labels, add --config.data.source=auto."
        )
    return chosen.read(options.root, options)


def read_other_data(source: str, options: ReadOptions) -> tuple[Table, Faults]:
    """Tries the run's own layout first, and then any that needs no setting."""
    path, own = options.root, options.layout
    plain = dataclasses.replace(own, layout=None, images="", masks="", labels="")
    _check_path(options)
    attempts = [(_AUTO, plain)]
    if listing.is_folder(path):
        if source in _NAMED and not mask_folders.has_image_folder(path):
            attempts.insert(0, (_NAMED[source], plain))
        elif own != plain:
            attempts.insert(0, (_AUTO, own))
    errors = []
    for each, layout in attempts:
        faults = Faults()
        try:
            table = each.read(path, dataclasses.replace(options, layout=layout, faults=faults))
            faults.raise_any()
            return table, faults
        except UserError as error:
            errors.append(str(error))
    if len(set(errors)) > 1:
        raise UserError(f"In the run's layout: {errors[0]}\nIn any other: {errors[1]}")
    raise UserError(errors[0])


def _check_path(options: ReadOptions) -> None:
    if not as_path(options.root).exists():
        raise UserError(f"There is no folder or file {options.root}. Check the path.")
    if options.root.lower().endswith(".npz") and options.masks and options.masks.tile_size:
        raise UserError("data.tile_size does not apply to arrays. Use folders.")
