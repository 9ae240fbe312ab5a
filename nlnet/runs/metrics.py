"""metrics.jsonl: one JSON object a line, and at most one line a step."""

import dataclasses
import json

from etils import epath

from nlnet.errors import UserError
from nlnet.runs import storage

Record = dict[str, float]


@dataclasses.dataclass(frozen=True)
class MetricsFile:
    path: epath.Path

    def read(self) -> list[Record]:
        content = self.path.read_bytes() if self.path.exists() else b""
        *lines, _unfinished = content.split(b"\n")
        return [self._parse(line, number) for number, line in enumerate(lines, 1) if line.strip()]

    def append(self, record: Record) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(record) + "\n")

    def rewrite(self, records: list[Record]) -> None:
        with storage.replacing(self.path) as file:
            file.write("".join(json.dumps(record) + "\n" for record in records).encode())

    def _parse(self, line: bytes, number: int) -> Record:
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not (
            isinstance(record, dict)
            and type(record.get("step")) is int
            and all(isinstance(value, int | float) for value in record.values())
        ):
            raise UserError(
                f"Line {number} of {self.path} is not a step's metrics. Remove it: {line[:80]!r}"
            )
        return record
