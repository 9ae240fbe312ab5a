"""Data sets: finding, decoding and batching them. Importing this loads no TensorFlow."""

from nlnet.data.factory import describe, open_evaluation, open_source, read_catalog
from nlnet.data.loaders.errors import explained_errors
from nlnet.data.manifest import Manifest
from nlnet.data.source import IGNORED, NOISE, Catalog, EvaluationBatch, Shard, Source, Split

__all__ = [
    "IGNORED",
    "NOISE",
    "Catalog",
    "EvaluationBatch",
    "Manifest",
    "Shard",
    "Source",
    "Split",
    "describe",
    "explained_errors",
    "open_evaluation",
    "open_source",
    "read_catalog",
]
