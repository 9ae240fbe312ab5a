"""The `check` command."""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath

from nlnet import data
from nlnet.checking import contact_sheet
from nlnet.checking.census import Reading, SplitStats, measure, read_all, repeats
from nlnet.checking.report import report_lines
from nlnet.config import Config, override
from nlnet.data.factory import uses_tfds
from nlnet.data.loaders.cache import Cache
from nlnet.data.loaders.python_loader import ExampleSplit
from nlnet.data.readers import segmentation
from nlnet.data.readers.segmentation.layouts import LAYOUTS
from nlnet.data.source import Examples
from nlnet.errors import UserError
from nlnet.runs.storage import is_remote
from nlnet.support.progress import progress_bar

REPORT, SHEET = "check-report.txt", "check-examples.png"


@dataclasses.dataclass
class _Findings:
    class_names: tuple[str, ...]
    censuses: dict[str, SplitStats] = dataclasses.field(default_factory=dict)
    train: data.Split | None = None  # the training examples that can be read


def check_data(config: Config, out: str | os.PathLike[str]) -> None:
    """Prints the counts and writes them with a contact sheet to `out`. Raises all faults as one."""
    path = os.path.expanduser(config.data.path)
    folder = _out_folder(out, path)
    batch = {"train.batch_size": contact_sheet.EXAMPLES, "train.accumulate": 1}
    config = override(config, batch | {"data.path": path, "data.cache_gb": 0.0})
    faults: list[str] = []
    findings = (_read_records if uses_tfds(config) else _read_examples)(config, faults)
    faults = list(dict.fromkeys([*faults, *repeats(findings.censuses)]))

    counts = "\n".join(report_lines(findings.censuses, findings.class_names))
    heading = f"{len(faults):,} fault{'s' * (len(faults) != 1)}"
    verdict = "\n  ".join([f"{heading}:", *faults]) if faults else "No faults."
    print(counts.encode(errors="backslashreplace").decode())  # Names need not be UTF-8.
    folder.mkdir(parents=True, exist_ok=True)
    (folder / REPORT).write_text(f"{counts}\n{verdict}\n", "utf-8", "backslashreplace")
    (folder / SHEET).unlink(missing_ok=True)  # An earlier check's would pass for this one's.
    if findings.train:
        contact_sheet.draw(findings.train, config, findings.class_names).save(folder / SHEET)
    print(f"Wrote {REPORT}{f' and {SHEET}' if findings.train else ''} in {folder}", flush=True)
    if faults:
        raise UserError(verdict)
    print(verdict)


def _out_folder(out: str | os.PathLike[str], data_path: str) -> Path:
    folder = Path(out).expanduser()
    if is_remote(os.fspath(out)) or folder.is_file():
        raise UserError(f"--out must be a folder on this machine, and {out} is not.")
    if data_path and folder.resolve().is_relative_to(Path(data_path).resolve()):
        raise UserError(
            f"{out} is inside {data_path}, where the contact sheet would be taken for data. "
            "Choose another --out."
        )
    return folder


def _read_examples(config: Config, faults: list[str]) -> _Findings:
    path = config.data.path
    has_pairs = config.task == "segmentation" and config.data.source in LAYOUTS
    if has_pairs and path and epath.Path(path).is_dir():
        catalog = segmentation.survey(config, faults)
    else:
        catalog = data.read_catalog(config)
    findings, classes = _Findings(catalog.class_names), len(catalog.class_names)
    for split, examples in catalog.splits.items():
        census = findings.censuses[split] = SplitStats(len(examples), classes, examples.name)
        _count(split, read_all(examples, classes), census, faults)
        if census.readable.all():
            try:
                examples.check()  # for what no single example shows
            except UserError as error:
                faults.append(str(error))
        if split == "train" and census.readable.any():
            sound = _Subset(examples, np.flatnonzero(census.readable))
            findings.train = ExampleSplit(sound, config, catalog.channels, Cache(0))
    return findings


def _read_records(config: Config, faults: list[str]) -> _Findings:
    """Records can only be read in order, as evaluation views them, and up to the first bad one."""
    source = data.open_source(config)
    findings, classes = _Findings(source.class_names), len(source.class_names)
    for name, split in source.splits.items():
        census = SplitStats(len(split), classes, f"{name} example {{}}".format)
        findings.censuses[name] = census
        try:
            with data.explained_errors():
                readings = (
                    measure(image, target, classes)
                    for batch in split.evaluation_batches(32, data.Shard())
                    for image, target in zip(batch.images, batch.targets, strict=False)
                )
                _count(name, readings, census, faults)
        except UserError as error:
            faults.append(f"{error} The rest of the {name} split was not read.")
    if findings.censuses["train"].readable.all():
        findings.train = source.splits["train"]
    return findings


def _count(
    split: str, readings: Iterable[Reading | list[str]], census: SplitStats, faults: list[str]
) -> None:
    with progress_bar(f"Reading {split}", len(census.readable)) as advance:
        for index, reading in enumerate(readings):
            if isinstance(reading, Reading):
                census.add(index, reading)
            else:
                faults += reading
            advance(1)


@dataclasses.dataclass
class _Subset(Examples):
    whole: Examples
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def name(self, index: int) -> str:
        return self.whole.name(self.indices[index])

    def image(self, index: int) -> np.ndarray:
        return self.whole.image(self.indices[index])

    def target(self, index: int) -> Any:
        return self.whole.target(self.indices[index])
