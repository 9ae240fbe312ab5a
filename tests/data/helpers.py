import io
import itertools
import struct
import zlib

import numpy as np
from PIL import Image

import nlnet.config
from nlnet.data import Shard


def configure(task="classification", seed=0, batch_size=4, **data):
    """A config for tiny images, with the fields of `data` by their short names."""
    values = {"image_size": 8} | data
    if task == "classification":
        values = {"crop": "none", "eval_crop": 1.0} | values
    if "path" in values:
        values["path"] = str(values["path"])
    fields = {f"data.{name}": value for name, value in values.items()}
    return nlnet.config.from_values(task, fields | {"seed": seed, "train.batch_size": batch_size})


def photo(height=24, width=32, seed=0):
    """Smooth colours, which JPEG keeps nearly as they are."""
    coarse = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))


def noise(height, width, seed=0, channels=3):
    return np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)


def flat(value, size=8):
    """An image that can be told by its grey, however it is cropped."""
    return np.full((size, size, 3), value, np.uint8)


def encoded(image, format, **options):
    file = io.BytesIO()
    picture = image if isinstance(image, Image.Image) else Image.fromarray(image)
    picture.save(file, format, **options)
    return file.getvalue()


def png(rows, width, height, depth, colour_type, **chunks):
    """Kinds that Pillow does not write. Chunks named after IDAT=None follow the pixels."""
    header = struct.pack(">2I5B", width, height, depth, colour_type, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    parts = {"IHDR": header, **chunks} | {"IDAT": pixels, "IEND": b""}
    named = [name.encode() + data for name, data in parts.items()]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each))
        for each in named
    )


def write(path, content=b""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else encoded(content, "PNG"))
    return path


def turned(image, format="JPEG"):
    """The file of a phone that was held upright."""
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(np.rot90(image), format, exif=exif, quality=98, subsampling=0)


def zeroed_scan_header(jpeg):
    """A colour JPEG as some phones write it."""
    end = jpeg.index(b"\xff\xda") + 14
    return jpeg[: end - 3] + bytes(3) + jpeg[end:]


def take(split, steps, first_step=0, shard=(0, 1)):
    return list(itertools.islice(split.training_arrays(first_step, Shard(*shard)), steps))


def greys(batches):
    return [int(image[0, 0, 0]) for batch in batches for image in batch["image"]]


def scored(split, batch_size=4, shard=(0, 1)):
    """Each evaluation image with its target."""
    batches = list(split.evaluation_batches(batch_size, Shard(*shard)))
    assert all(len(batch.images) == batch_size for batch in batches)
    return [pair for batch in batches for pair in zip(batch.images, batch.targets, strict=False)]


def assert_same(batches, others):
    for batch, other in zip(batches, others, strict=True):
        assert batch.keys() == other.keys() == {"image", "label", "noise"}
        for name in batch:
            np.testing.assert_array_equal(batch[name], other[name], strict=True)


def prepare_tfds(folder, name, features, splits, shards=None):
    """Has TFDS itself write a data set from lists of examples."""
    import tensorflow_datasets as tfds

    with tfds.core.registered.skip_registration():

        class Builder(tfds.core.GeneratorBasedBuilder):
            VERSION = tfds.core.Version("4.0.0")

            def _info(self):
                return tfds.core.DatasetInfo(
                    builder=self, features=tfds.features.FeaturesDict(features)
                )

            def _split_generators(self, _):
                return {split: self._generate_examples(each) for split, each in splits.items()}

            def _generate_examples(self, examples):
                yield from enumerate(examples)

    Builder.name = name
    options = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=shards)
    Builder(data_dir=folder).download_and_prepare(download_config=options)
