import collections
import tempfile
import tracemalloc
from multiprocessing.pool import ThreadPool

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from nlnet.data import read_catalog
from nlnet.data.decoding.pixels import PixelReader
from nlnet.data.source import IGNORED
from nlnet.data.tables import mask_formats
from nlnet.errors import UserError
from tests.data.segmentation.downloads import config_for, write_own


def read_tiled(root, tile_size, **data):
    config = config_for("segment", root, num_classes=3, tile_size=tile_size, **data)
    return read_catalog(config).splits


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 20))
@example(5, 30, 8)
@example(17, 16, 8)
def test_tiles_label_every_pixel_exactly_once(height, width, size):
    numbers = np.arange(height * width, dtype=np.int16).reshape(height, width)
    image = np.dstack(np.divmod(numbers, 256)).astype(np.uint8)
    seen = []
    for tile, ids in mask_formats.cut_tiles(image, numbers, size):
        assert (tile.shape, ids.shape) == ((size, size, 2), (size, size))
        shown = tile.astype(int) @ [256, 1]
        np.testing.assert_array_equal(shown[ids != IGNORED], ids[ids != IGNORED])
        assert len(np.unique(shown)) >= min(height, size) * min(width, size)  # no needless padding
        seen += ids[ids != IGNORED].tolist()
    assert sorted(seen) == list(range(height * width))


def test_a_sheet_is_on_one_side_and_decoded_once_in_any_order(tmp_path, monkeypatch):
    splits = read_tiled(write_own(tmp_path / "data", shape=(16, 24)), 8, val_fraction=0.5)
    decoded, read = collections.Counter(), PixelReader.read
    monkeypatch.setattr(
        PixelReader, "read", lambda self, path: decoded.update([path]) or read(self, path)
    )
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    files = set(tmp_path.rglob("*"))
    for examples in splits.values():
        order = np.random.default_rng(0).permutation(2 * len(examples)) % len(examples)
        with ThreadPool(4) as pool:
            images, targets = pool.map(examples.image, order), pool.map(examples.target, order)
        np.testing.assert_array_equal(np.array(images)[..., 0], np.array(targets) * 10)
    assert list(decoded.values()) == [1] * 10
    assert set(tmp_path.rglob("*")) == files
    train, val = ({s.name(i).split(" (")[0] for i in range(len(s))} for s in splits.values())
    assert len(train) + len(val) == 10


def test_memory_does_not_grow_with_the_sheets(tmp_path):
    def peak(count):
        root = write_own(tmp_path / str(count), count, shape=(256, 256))
        train = read_tiled(root, 128, val_fraction=0.0)["train"]
        tracemalloc.start()
        for i in range(len(train)):
            train.image(i)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(20) < 1.2 * peak(2)


def test_a_cut_off_sheet_is_named(tmp_path):
    sheet = write_own(tmp_path, 1, shape=(64, 64)) / "images/0.png"
    train = read_tiled(tmp_path, 32, val_fraction=0.0)["train"]
    sheet.write_bytes(sheet.read_bytes()[:500])
    with pytest.raises(UserError, match=r"0\.png.*truncated"):
        read_tiled(tmp_path, 32, val_fraction=0.0)
    for index in (3, 0):
        with pytest.raises(UserError, match=r"0\.png.*truncated"):
            train.image(index)


def test_too_many_tiles_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"263,169 tiles.*data\.tile_size"):
        read_tiled(write_own(tmp_path, 1, shape=(513, 513)), 1, val_fraction=0.0)


def test_a_full_disk_names_the_way_out(tmp_path, monkeypatch):
    with open("/dev/full", "r+b", buffering=0) as full:
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: full)
        train = read_tiled(write_own(tmp_path, 1), 8, val_fraction=0.0)["train"]
        with pytest.raises(UserError, match=r"No space left.*TMPDIR"):
            train.image(0)
