"""The validation split of data that comes without one."""

import hashlib

from nlnet.data.readers.classes import same_everywhere


def is_held_out(key: str, fraction: float) -> bool:
    """Whether the example or group of this name is for validation.

    Only the name decides, so the answer is the same on every machine and stays put when files are
    added. The key must not hold the data's location: give a relative path, a drive or a patient.
    """
    text = same_everywhere(key).encode(errors="surrogateescape")
    return int.from_bytes(hashlib.sha256(text).digest()[:8]) < fraction * 2**64
