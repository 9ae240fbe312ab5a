"""Readers of images with masks: a user's own folders and the five sets of the paper."""

from nlnet.data.readers.segmentation.catalog import read_catalog, read_unsplit, survey

__all__ = ["read_catalog", "read_unsplit", "survey"]
