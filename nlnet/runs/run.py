"""A run directory, and the config that it belongs to."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator

import filelock
from etils import epath

from nlnet.config import Config, flatten, from_values
from nlnet.errors import UserError
from nlnet.runs import storage
from nlnet.runs.checkpoints import Checkpoints
from nlnet.runs.metrics import MetricsFile

CONFIG, CURVES = "config.json", "curves.png"

# The run's length, where it runs and how it keeps its books may change between two starts.
_MAY_CHANGE = (
    "runtime.",
    "data.cache_gb",
    "train.accumulate",
    "train.checkpoint_steps",
    "train.epochs",
    "train.eval_epochs",
    "train.keep_checkpoints",
    "train.log_steps",
    "train.steps",
)


@dataclasses.dataclass(frozen=True)
class RunMetadata:
    """What training learnt of the data and the model."""

    class_names: tuple[str, ...]
    channels: int = 3
    train_examples: int = 0
    parameters: int = 0
    macs: int = 0


@dataclasses.dataclass(frozen=True)
class Run:
    path: epath.Path
    config: Config
    metadata: RunMetadata

    @classmethod
    def open(cls, workdir: epath.PathLike) -> "Run":
        path = epath.Path(workdir).expanduser()
        if not (path / CONFIG).exists():
            raise UserError(f"{path} is not a run directory: it has no {CONFIG}.")
        try:
            stored = json.loads((path / CONFIG).read_text())
            storage.check_format(stored.pop("format"), path / CONFIG)
            metadata = {
                field.name: stored.pop(field.name) for field in dataclasses.fields(RunMetadata)
            }
            metadata["class_names"] = tuple(metadata["class_names"])
            return cls(path, from_values(stored["task"], flatten(stored)), RunMetadata(**metadata))
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise UserError(f"{path / CONFIG} is damaged or not nlnet's ({error!r}).") from error

    @classmethod
    def create(cls, workdir: epath.PathLike, config: Config, metadata: RunMetadata) -> "Run":
        run = cls(epath.Path(workdir), config, metadata)
        run.write_config()
        return run

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path / "checkpoints")

    @property
    def metrics(self) -> MetricsFile:
        return MetricsFile(self.path / "metrics.jsonl")

    def write_config(self) -> None:
        stored = (
            {"format": storage.FORMAT} | self.config.to_dict() | dataclasses.asdict(self.metadata)
        )
        self.path.mkdir(parents=True, exist_ok=True)
        with storage.replacing(self.path / CONFIG) as file:
            file.write(json.dumps(stored, indent=2).encode() + b"\n")

    def check_directory(self) -> None:
        """Refuses a directory in which this run would overwrite another's work."""
        if (self.path / CONFIG).exists():
            earlier = Run.open(self.path)
            has_results = earlier.checkpoints.steps() or earlier.metrics.read()
            if has_results and (changes := self._changes_since(earlier)):
                raise UserError(
                    f"{self.path} belongs to another config. Choose a new --workdir, or put back:"
                    + "".join(f"\n  {change}" for change in changes)
                )
            return
        for path in (self.checkpoints.folder, self.metrics.path, self.path / CURVES):
            if path.exists():
                raise UserError(f"{path} is not from an nlnet run. Choose a new --workdir.")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps a second trainer out of a local directory, for as long as this process lives."""
        with contextlib.ExitStack() as stack:
            if not storage.is_remote(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(filelock.FileLock(self.path / ".lock", blocking=False))
                except filelock.Timeout:
                    raise UserError(
                        f"Another process is training in {self.path}. "
                        "Stop it, or choose a new --workdir."
                    ) from None
            yield

    def _changes_since(self, earlier: "Run") -> list[str]:
        if self.config.task != earlier.config.task:
            return [f"task: was {earlier.config.task}, now {self.config.task}"]
        before, now = earlier._identity(), self._identity()
        return [
            f"{name}: was {before[name]!r:.200}, now {value!r:.200}"
            for name, value in now.items()
            if value != before[name]
        ]

    def _identity(self) -> dict[str, object]:
        fields = {k: v for k, v in flatten(self.config).items() if not k.startswith(_MAY_CHANGE)}
        return fields | {
            "the data's classes": self.metadata.class_names,
            "the data's channels": self.metadata.channels,
            "the number of training examples": self.metadata.train_examples,
        }
