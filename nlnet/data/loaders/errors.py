"""Carries a user's mistake out of tf.data, which turns every exception into one of its own."""

import base64
import contextlib
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from nlnet.data.decoding.images import GRAPH_REFUSAL, read_image
from nlnet.errors import UserError

# The text is in base64, because TensorFlow escapes it and wraps it in more text.
_REPORT = re.compile(r"nlnet (?:message|file with (\d+) channels) <([\w=-]*)>")
_DECODER_REFUSAL = re.compile(re.escape(GRAPH_REFUSAL) + r"([^\]]*)\]")
_DECODER_FAILURE = re.compile(r"\{\{node [^}]*(Decode(AndCrop)?(Jpeg|Png|Bmp|Image)|JpegShape)")


@contextlib.contextmanager
def explained_errors() -> Iterator[None]:
    """Turns a TensorFlow error that bad data caused into a UserError, and lets others pass."""
    try:
        yield
    except Exception as error:
        tf = sys.modules.get("tensorflow")
        if tf and isinstance(error, tf.errors.OpError) and (cause := _cause(error.message)):
            raise UserError(cause) from error
        raise


def refuse_unless(condition: Any, message: Any) -> Any:
    """Inside tf.data, fails in a way that `explained_errors` turns into this message."""
    return _report(condition, "message", message)


def blame_file_unless(condition: Any, path: Any, channels: int) -> None:
    """The same for an image file, whose fault `explained_errors` then finds out."""
    _report(condition, f"file with {channels} channels", path)


def _report(condition: Any, kind: str, text: Any) -> Any:
    import tensorflow as tf

    encoded = tf.io.encode_base64(text, pad=True)
    return tf.debugging.Assert(condition, [tf.strings.join([f"nlnet {kind} <", encoded, ">"])])


def _cause(message: str) -> str | None:
    if damage := re.search(r"(corrupted|truncated) record at \d+", message):
        return f"A file of the TFDS data set is damaged ({damage[0]}). Copy or prepare it again."
    if refusal := _DECODER_REFUSAL.search(message):
        return f"An image in the TFDS data set cannot be decoded: {refusal[1]}"
    if _DECODER_FAILURE.search(message):
        return "An image in the TFDS data set is damaged. Prepare the data set again without it."
    if not (report := _REPORT.search(message)):
        return None
    channels, text = report[1], os.fsdecode(base64.urlsafe_b64decode(report[2]))
    if not channels:
        return text
    try:
        read_image(text, int(channels))
    except UserError as error:
        return str(error)
    return f"TensorFlow could not read {text}. If that happens again, replace or remove it."
