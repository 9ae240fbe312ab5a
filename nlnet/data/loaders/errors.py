"""Carries a user's mistake out of tf.data, which turns every exception into one of its own."""

import ast
import base64
import contextlib
import dataclasses
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from nlnet.data.decoding.images import GRAPH_REFUSAL
from nlnet.data.decoding.pixels import PixelReader
from nlnet.errors import UserError

# The text is in base64, because TensorFlow escapes it and wraps it in more text.
_REPORT = re.compile(r"nlnet (message|file) <([\w=-]*)>")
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


def blame_file_unless(condition: Any, path: Any, pixels: PixelReader) -> None:
    """The same for an image file, whose fault `explained_errors` then finds out."""
    _report(condition, "file", f"{dataclasses.astuple(pixels)}\n" + path)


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
    text = os.fsdecode(base64.urlsafe_b64decode(report[2]))
    if report[1] == "message":
        return text
    reader, path = text.split("\n", 1)
    try:
        PixelReader(*ast.literal_eval(reader)).read(path)
    except UserError as error:
        return str(error)
    return f"TensorFlow could not read {path}. If that happens again, replace or remove it."
