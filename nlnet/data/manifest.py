"""A run's record of which example was in which split."""

import dataclasses
import io

import numpy as np

from nlnet.errors import UserError

RECORD = np.dtype([("content", "<u8"), ("name", "<u8"), ("label", "<i2"), ("split", "u1")])


@dataclasses.dataclass(frozen=True, eq=False)
class Manifest:
    """One record for each example that a run has ever seen."""

    records: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, RECORD))

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        np.savez(buffer, records=self.records)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Manifest":
        try:
            return cls(np.load(io.BytesIO(content), allow_pickle=False)["records"])
        except Exception as error:  # zipfile and NumPy each raise kinds of their own.
            raise UserError(f"The record of the run's data is damaged: {error}") from error
