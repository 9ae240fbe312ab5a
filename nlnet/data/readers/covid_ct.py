"""COVID-19 CT Lung and Infection Segmentation, from Zenodo or Kaggle, split by patient."""

import os
import re
from collections.abc import Sequence

from nlnet.data.decoding import contrast
from nlnet.data.decoding.volumes import NIFTI_SUFFIXES
from nlnet.data.preprocess import ValueRange
from nlnet.data.readers import listing, pairing
from nlnet.data.readers.annotation_files import read_lines
from nlnet.data.tables.base import Reader, ReadOptions
from nlnet.data.tables.masks import MaskTable
from nlnet.data.tables.volumes import VolumeFormat

CLASS_NAMES = ("background", "left lung", "right lung", "infection")
_ZENODO, _KAGGLE, _MASKS = "COVID-19-CT-Seg_20cases", "ct_scans", "Lung_and_Infection_Mask"


class ChestFormat(VolumeFormat):
    def measure_range(
        self, paths: Sequence[str], channels: int, held_out: Sequence[str]
    ) -> ValueRange:
        return contrast.measure_range(paths, channels, held_out, lung_window=True)


def read(path: str, options: ReadOptions) -> MaskTable:
    roots = pairing.find_roots(path, _ZENODO, _MASKS) or pairing.find_roots(path, _KAGGLE, _MASKS)
    root = pairing.only_root(roots, path, f"{_ZENODO} or {_KAGGLE} beside {_MASKS}")
    scans = _volumes(pairing.subfolder(root, _ZENODO, _KAGGLE))
    if not pairing.subfolder(root, _ZENODO):
        table = os.path.join(root, "metadata.csv")
        mask_names = _kaggle_mask_names(table)
        for name, scan in scans:
            if name not in mask_names:
                options.faults.add_unpaired(f"{table} names no mask for {scan}.")
        scans = [(mask_names[name], scan) for name, scan in scans if name in mask_names]
    masks = pairing.subfolder(root, _MASKS)
    rows = pairing.pair_by_name(scans, _volumes(masks), masks, options.faults)
    # Radiopaedia's scans are named <patient>_<study>_<series>.
    rows = [row._replace(group=re.sub(r"^(radiopaedia_\d+)_.*", r"\1", row.name)) for row in rows]
    return MaskTable({"train": rows}, options, CLASS_NAMES, ChestFormat)


def _volumes(folder: str) -> list[tuple[str, str]]:
    return list(pairing.with_names(folder, listing.list_files(folder, NIFTI_SUFFIXES)))


def _kaggle_mask_names(table: str) -> dict[str, str]:
    """Maps scans' names to masks'. The cells are paths, whose last folder says what they are."""
    cell = r"\b{}[/\\]([^/\\]+?)\.nii"
    names = {}
    for line in read_lines(table):
        scan = re.search(cell.format("ct_scans"), line)
        mask = re.search(cell.format("lung_and_infection_mask"), line)
        if scan and mask:
            names[scan[1]] = mask[1]
    return names


READER = Reader(read, class_names=CLASS_NAMES, channels=1, tile_size=0)
