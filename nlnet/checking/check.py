"""The `check` command."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nlnet import data
from nlnet.checking import contact_sheet
from nlnet.checking.report import class_warnings, printable, report_lines
from nlnet.checking.stats import ExampleStats, SplitStats, find_duplicates, measure, read_all
from nlnet.config import Config, override
from nlnet.data.decoding.inspection import complaints, inspect_all
from nlnet.data.loaders import create_loaders
from nlnet.data.source import Examples
from nlnet.data.tables.base import Faults
from nlnet.data.tfds_location import uses_tfds
from nlnet.errors import UserError
from nlnet.runs.storage import is_remote
from nlnet.support.progress import progress_bar

REPORT, SHEET = "check-report.txt", "check-examples.png"


@dataclasses.dataclass
class _Findings:
    class_names: tuple[str, ...]
    stats: dict[str, SplitStats] = dataclasses.field(default_factory=dict)
    summary: str = ""
    unused: Mapping[str, str] = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)
    train: data.Split | None = None  # the training examples that can be read


def check_data(config: Config, out: str | os.PathLike[str]) -> None:
    """Decodes every example of a config's data, and prints the counts of each class.

    Args:
        config: The config that training will get.
        out: A local folder for the report and a contact sheet.

    Raises:
        UserError: If the data has faults. The message lists all of them.

    Example:
        check_data(nlnet.config.load("classify", {"data.path": "photos"}), "nlnet-check")
    """
    path = os.path.expanduser(config.data.path)
    folder = _out_folder(out, path)
    batch = {"train.batch_size": contact_sheet.EXAMPLES, "train.accumulate": 1}
    config = override(config, batch | {"data.path": path, "data.cache_gb": 0.0})
    faults: list[str] = []
    findings = (_read_records if uses_tfds(config) else _read_examples)(config, faults)
    faults = list(dict.fromkeys([*faults, *find_duplicates(findings.stats)]))

    warnings = [*class_warnings(findings.stats, findings.class_names), *findings.warnings]
    lines = [*report_lines(findings.stats, findings.class_names), findings.summary]
    counts = "\n".join([*lines, *(f"Warning: {warning}" for warning in warnings)])
    unused = "".join(f"Unused ({reason}): {path}\n" for path, reason in findings.unused.items())
    heading = f"{len(faults):,} fault{'s' * (len(faults) != 1)}"
    summary = "\n  ".join([f"{heading}:", *faults]) if faults else "No faults."
    print(printable(counts))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / REPORT).write_text(f"{counts}\n{summary}\n{unused}", "utf-8", "backslashreplace")
    (folder / SHEET).unlink(missing_ok=True)  # An earlier check's would pass for this one's.
    if findings.train:
        contact_sheet.draw(findings.train, config, findings.class_names).save(folder / SHEET)
    print(f"Wrote {REPORT}{f' and {SHEET}' if findings.train else ''} in {folder}", flush=True)
    if faults:
        raise UserError(summary)
    print(summary)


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
    try:
        catalog = data.read_catalog(config, Faults(messages=faults))
    except UserError as error:
        if not faults:
            raise
        if not str(error).startswith(faults[0]):  # or else it only repeats the first few
            faults.append(str(error))
        return _Findings((), summary="The images were not read, as these faults come first.")
    findings = _Findings(catalog.class_names, summary=catalog.summary, unused=catalog.unused)
    classes = len(catalog.class_names)
    for split, examples in catalog.splits.items():
        stats = findings.stats[split] = SplitStats(len(examples), classes, examples.file)
        _count(split, read_all(examples, classes), stats, faults)
        findings.warnings += _complaints(examples, stats)
        if stats.readable.all():
            try:
                examples.check()  # for faults of the split as a whole
            except UserError as error:
                faults.append(str(error))
        if split == "train" and stats.readable.any():
            readable = {split: _Subset(examples, np.flatnonzero(stats.readable))}
            findings.train = create_loaders(readable, config, catalog.channels)[split]
    return findings


def _complaints(examples: Examples, stats: SplitStats) -> list[str]:
    """What the decoder says of files that it still decodes, which may show as stripes."""

    def complain(file: str) -> list[str]:
        with contextlib.suppress(UserError):  # Arrays and generated examples are no files.
            return [f"{file} decodes, but may be damaged: {each}" for each in complaints(file)]
        return []

    files = list(dict.fromkeys(map(examples.file, np.flatnonzero(stats.readable).tolist())))
    return [warning for each in inspect_all(files, complain) for warning in each]


def _read_records(config: Config, faults: list[str]) -> _Findings:
    """TFDS records can only be read in order, preprocessed, and up to the first bad one."""
    source = data.open_source(config)
    findings = _Findings(source.class_names, summary=source.summary)
    classes = len(source.class_names)
    for name, split in source.splits.items():
        stats = SplitStats(len(split), classes, f"{name} example {{}}".format)
        findings.stats[name] = stats
        try:
            with data.explained_errors():
                results = (
                    measure(image, target, classes)
                    for batch in split.evaluation_batches(32, data.Shard())
                    for image, target in zip(batch.images, batch.targets, strict=False)
                )
                _count(name, results, stats, faults)
        except UserError as error:
            faults.append(f"{error} The rest of the {name} split was not read.")
    if findings.stats["train"].readable.all():
        findings.train = source.splits["train"]
    return findings


def _count(
    split: str, results: Iterable[ExampleStats | list[str]], stats: SplitStats, faults: list[str]
) -> None:
    with progress_bar(f"Reading {split}", len(stats.readable)) as advance:
        for index, result in enumerate(results):
            if isinstance(result, ExampleStats):
                stats.add(index, result)
            else:
                faults += result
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
