"""Turns examples into batches. Importing this package loads no TensorFlow."""

from nlnet.data.loaders.factory import create_loaders

__all__ = ["create_loaders"]
