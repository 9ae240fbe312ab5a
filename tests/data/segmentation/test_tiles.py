import collections
import tempfile
import tracemalloc
from multiprocessing.pool import ThreadPool

import nibabel
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from nlnet.data import read_catalog
from nlnet.data.decoding.pixels import PixelReader
from nlnet.data.decoding.volumes import as_stored, read_mask, read_volume
from nlnet.data.source import IGNORED
from nlnet.data.tables import mask_formats
from nlnet.errors import UserError
from tests.data.segmentation.downloads import config_for, random_ids, write_own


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


def save_volume(path, values, affine):
    nibabel.save(nibabel.Nifti1Image(values, affine), path)
    return path


@given(st.permutations(range(3)), st.tuples(*[st.sampled_from([-1, 1])] * 3))
def test_scans_look_alike_however_their_axes_are_stored(tmp_path_factory, order, signs):
    ras = random_ids(255, (5, 4, 3))  # towards the right, the front and the head
    stored = ras[:: signs[0], :: signs[1], :: signs[2]].transpose(order)
    folder = tmp_path_factory.mktemp("scan")
    scan = save_volume(folder / "scan.nii", stored, np.diag([*signs, 1])[:, [*order, 3]])
    slices, volume = read_volume(scan)
    np.testing.assert_array_equal(slices[..., 0], ras[::-1, ::-1].T)
    np.testing.assert_array_equal(as_stored(slices[..., 0], volume), stored)
    mask = save_volume(folder / "mask.nii", stored, np.eye(4))
    np.testing.assert_array_equal(read_mask(mask, scan), slices[..., 0])


def test_hounsfield_units_are_windowed(tmp_path):
    values = np.array([-3000, -1250, -950, 250, 3000], np.int16).reshape(1, 1, 5)
    slices, _ = read_volume(save_volume(tmp_path / "a.nii.gz", values, np.eye(4)))
    assert slices.ravel().tolist() == [0, 0, 51, 255, 255]


@pytest.mark.parametrize(
    ("values", "kept", "cause"),
    [
        (np.full((2, 2, 2), 4000.0), None, "Hounsfield"),
        (np.full((2, 2, 2), np.nan), None, "Hounsfield"),
        (np.zeros((2, 2, 2, 3)), None, "three axes"),
        (np.zeros((9, 9, 9)), 900, "cannot be read"),
        (np.zeros((9, 9, 9)), 0, "cannot be read"),
    ],
)
def test_unusable_scans_are_refused(tmp_path, values, kept, cause):
    scan = save_volume(tmp_path / "a.nii", values, np.eye(4))
    scan.write_bytes(scan.read_bytes()[:kept])
    with pytest.raises(UserError, match=rf"a\.nii.*{cause}"):
        read_volume(scan)
