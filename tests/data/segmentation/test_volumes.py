import sys
import tracemalloc

import nibabel
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from nlnet.data import read_catalog
from nlnet.data.decoding.contrast import LUNG_WINDOW, measure_range, read_slices
from nlnet.data.decoding.pixels import PixelReader
from nlnet.data.decoding.volumes import is_volume, open_volume
from nlnet.errors import UserError
from tests.data.segmentation.downloads import config_for, random_ids

IDS = random_ids(3, (10, 8, 3))  # towards the right, the front and the head
AFFINE = np.array([[0.7, 0, 0, -90], [0, 0.7, 0, 12], [0, 0, 5, 3], [0, 0, 0, 1]])
ORIENTATIONS = st.builds(
    lambda order, signs: np.transpose([order, signs]),
    st.permutations(range(3)),
    st.tuples(*[st.sampled_from([-1, 1])] * 3),
)


def save(path, values, affine=AFFINE, turn=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = nibabel.Nifti1Image(values, affine)
    nibabel.save(image if turn is None else image.as_reoriented(turn), path)
    return str(path)


def axial(values):
    return values[::-1, ::-1].transpose(2, 1, 0)


def pixels(path, value_range, channels=1):
    return read_slices(open_volume(path), PixelReader(channels, value_range))


def write_scans(root, scans, folders=("images", "masks")):
    for number, scan in enumerate(scans):
        for folder, values in zip(folders, (scan, IDS), strict=True):
            save(root / folder / f"{number}.nii.gz", values)
    return root


def write_chests(root, scans):
    return write_scans(root, scans, ("COVID-19-CT-Seg_20cases", "Lung_and_Infection_Mask"))


def read(root, name="segment", **data):
    """The catalog, and all its images and masks."""
    data = {"val_fraction": 0.0} | ({"num_classes": 3} if name == "segment" else {}) | data
    catalog = read_catalog(config_for(name, root, **data))
    train = catalog.splits["train"]
    indices = range(len(train))
    return catalog, *(np.stack([get(i) for i in indices]) for get in (train.image, train.target))


def by_class(*values, dtype=np.float32):
    return np.array(values, dtype)[IDS]


def greys(images, masks):
    return [np.unique(images[masks == id_]).tolist() for id_ in range(3)]


@given(ORIENTATIONS, ORIENTATIONS)
def test_scans_and_masks_line_up_however_each_is_stored(tmp_path_factory, turn, mask_turn):
    folder = tmp_path_factory.mktemp("scan")
    scan = open_volume(save(folder / "scan.nii", IDS, turn=turn))
    mask = scan.open_mask(save(folder / "mask.nii", IDS, turn=mask_turn))
    np.testing.assert_array_equal(scan.read()[..., 0], axial(IDS))
    np.testing.assert_array_equal(mask.read()[..., 0], axial(IDS))
    assert (mask.slice_count, *mask.slice_size) == (3, 8, 10)
    np.testing.assert_array_equal(scan.as_stored(axial(IDS)), nibabel.load(scan.path).dataobj)


@pytest.mark.parametrize("affine", [None, np.eye(4), np.diag([-1, -1, 1, 1])])
def test_a_mask_without_a_real_affine_is_taken_as_stored(tmp_path, affine):
    scan = open_volume(save(tmp_path / "scan.nii", IDS, turn=[[1, -1], [0, 1], [2, -1]]))
    stored = np.asarray(nibabel.load(scan.path).dataobj)
    mask = scan.open_mask(save(tmp_path / "mask.nii", stored, affine))
    np.testing.assert_array_equal(mask.read(), scan.read())


@pytest.mark.parametrize(
    ("values", "affine", "cause"),
    [
        (IDS, AFFINE + np.eye(4, k=3), "do not lie on"),
        (IDS, AFFINE @ np.diag([2, 1, 1, 1]), "do not lie on"),
        (IDS[1:], AFFINE, "9×8×3, but .* 10×8×3"),
        (np.stack([IDS, IDS], -1), AFFINE, "has 2 channels, but a mask"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(tmp_path, values, affine, cause):
    save(write_scans(tmp_path, [IDS, IDS]) / "masks/1.nii.gz", values, affine)
    with pytest.raises(UserError, match=cause):
        read(tmp_path)


def test_format_1_keeps_its_pixels_axis_and_unaligned_masks(tmp_path):
    thick = np.diag([5.0, 1, 1, 1])
    write_chests(tmp_path, [IDS])
    save(tmp_path / "COVID-19-CT-Seg_20cases/0.nii.gz", by_class(-3000, -950, 3000), thick)
    _, images, masks = read(tmp_path, "covid_ct", value_range="dtype", mask_encoding="format1")
    np.testing.assert_array_equal(masks, axial(IDS))
    assert greys(images, masks) == [[0], [51], [255]]
    assert pixels(save(tmp_path / "a.nii", by_class(0, 0.9, 9)), "dtype").max() == 9
    with pytest.raises(UserError, match="Hounsfield"):
        pixels(save(tmp_path / "a.nii", by_class(0, 1, 4000)), "dtype")


@pytest.mark.parametrize(
    ("shape", "spacing", "slices"),
    [
        ((6, 5), (1, 1, 1), (1, 5, 6, 1)),
        ((6, 1, 4), (1, 1, 1), (1, 4, 6, 1)),
        ((6, 5, 4), (3, 1, 1), (6, 4, 5, 1)),
        ((6, 5, 4, 2), (1, 1.5, 1), (4, 5, 6, 2)),
        ((6, 5, 4, 1, 3), (1, 1, 1), (4, 5, 6, 3)),
    ],
)
def test_slices_follow_the_scanner_and_further_axes_are_channels(tmp_path, shape, spacing, slices):
    values = random_ids(255, shape)
    volume = open_volume(save(tmp_path / "a.nii", values, np.diag([*spacing, 1])))
    assert volume.read().shape == slices
    np.testing.assert_array_equal(volume.as_stored(volume.read()).reshape(shape), values)
    volume.write_mask(volume.read()[..., 0], tmp_path / "mask")
    first = values.reshape(*shape[:3], -1)[..., 0]
    np.testing.assert_array_equal(nibabel.load(tmp_path / "mask.nii.gz").dataobj, first)


def test_scans_without_a_common_scale_are_scaled_one_by_one(tmp_path):
    scans = [by_class(10, 30, 110, dtype=np.uint8), by_class(1e5, 3e5, 11e5), by_class(1, 3, 11)]
    scans[2][IDS == 0] = np.where(np.arange((IDS == 0).sum()) % 2, np.nan, 1)
    catalog, images, masks = read(write_scans(tmp_path, scans))
    assert catalog.settings["data.value_range"] == "per_file"
    assert catalog.channels == 1
    assert greys(images, masks) == [[0], [51], [255]]


def test_8_bit_scans_are_kept_unless_their_scales_differ(tmp_path):
    scans = [by_class(0, 20, 100, dtype=np.uint8), by_class(0, 20, 110, dtype=np.uint8)]
    assert greys(*read(write_scans(tmp_path, scans))[1:]) == [[0], [20], [100, 110]]
    scans[1] = 2 * scans[0]
    assert greys(*read(write_scans(tmp_path, scans))[1:]) == [[0], [51], [255]]


def test_ct_scans_share_a_range_that_ignores_padding(tmp_path):
    scans = [by_class(-1000, 0, 40), by_class(-3024, 0, 1016)]
    scans[1][:, :6] = by_class(-1000, 0, 40)[:, :6]
    catalog, images, masks = read(write_scans(tmp_path, scans))
    assert catalog.settings["data.value_range"] == (-1024, 1016)
    assert greys(images, masks) == [[0, 3], [128], [133, 255]]
    assert greys(*read(tmp_path, value_range=(-10, 41))[1:]) == [[0], [50], [250, 255]]


def test_the_range_comes_from_the_training_volumes(tmp_path):
    write_scans(tmp_path / "train", [by_class(100, 300, 600)])
    write_scans(tmp_path / "val", [by_class(100, 300, 900)])
    assert read(tmp_path)[0].settings["data.value_range"] == (100, 600)
    write_scans(tmp_path / "val", [by_class(10, 30, 60)])  # So the scale is arbitrary after all.
    assert read(tmp_path)[0].settings["data.value_range"] == "per_file"


def test_a_ct_crop_without_air_shares_the_range_and_any_window_applies(tmp_path):
    write_scans(tmp_path, [by_class(-1000, 0, 40), by_class(-100, 0, 1000)])
    assert greys(*read(tmp_path)[1:])[1] == [128]
    assert greys(*read(tmp_path, value_range=(-1, 4))[1:]) == [[0], [51], [255]]


def test_each_modality_keeps_its_contrast(tmp_path):
    scan = np.stack([by_class(0, 20, 100), by_class(5000, 1000, 0)], -1)
    _, images, masks = read(write_scans(tmp_path, [scan, scan]))
    assert greys(images[..., 0], masks) == [[0], [51], [255]]
    assert greys(images[..., 1], masks) == [[255], [51], [0]]
    save(tmp_path / "images/1.nii.gz", scan[..., 0])
    with pytest.raises(UserError, match=r"1\.nii\.gz has 1 channels, but the network takes 2"):
        read(tmp_path)


def test_chest_scans_get_the_lung_window_in_their_own_units(tmp_path):
    hounsfield, windowed = by_class(-1250, -750, 40), by_class(0, 85, 219)
    counts = by_class(-2000, 274, 1064, dtype=np.int16)
    scans = [hounsfield, counts, windowed, windowed / 255]
    catalog, images, masks = read(write_chests(tmp_path, scans), "covid_ct")
    assert catalog.settings["data.value_range"] == LUNG_WINDOW
    assert greys(images, masks) == [[0], [85], [219]]


@pytest.mark.parametrize(("scale", "high"), [(1e-3, 1000), (1e3, 1000), (1, 255)])
def test_a_scan_on_another_scale_than_the_runs_is_refused(tmp_path, scale, high):
    with pytest.raises(UserError, match=r"a\.nii runs from .*value_range=per_file"):
        pixels(save(tmp_path / "a.nii", by_class(0, 400, 900) * scale), (0, high))


def test_ids_that_were_saved_with_a_scale_are_rounded(tmp_path):
    mask = nibabel.Nifti1Image(IDS.astype(float), AFFINE, dtype=np.int16)
    nibabel.save(mask, write_scans(tmp_path, [IDS]) / "masks/0.nii.gz")
    np.testing.assert_array_equal(read(tmp_path)[2], axial(IDS))


def test_slices_are_split_by_volume_and_may_be_tiled(tmp_path):
    write_scans(tmp_path, [IDS + n for n in range(8)])
    config = config_for("segment", tmp_path, num_classes=3, val_fraction=0.5, tile_size=8)
    splits = read_catalog(config).splits.values()
    train, val = ({split.file(i) for i in range(len(split))} for split in splits)
    assert train and val and not train & val
    assert sum(map(len, splits)) == 8 * 3 * 2
    assert sum((s.target(i) >= 0).sum() for s in splits for i in range(len(s))) == 8 * IDS.size


def write_pages(path, slices):
    first, *rest = map(Image.fromarray, slices)
    first.save(path, save_all=True, append_images=rest)


@pytest.mark.parametrize(
    ("axes", "kind"), [("ZYX", None), ("ZCYX", "imagej"), ("TZYX", "imagej"), ("CTYX", "ome")]
)
def test_tiff_stacks_are_slices_and_give_stacks(tmp_path, axes, kind):
    ids = random_ids(3, (6, 20, 24))
    grey = np.array([100, 900, 4100], np.uint16)[ids]
    layouts = {"ZCYX": np.stack([grey] * 2, 1), "CTYX": np.stack([grey] * 2)}
    stored = (layouts | {"ZYX": grey, "TZYX": grey.reshape(2, 3, 20, 24)})[axes]
    image, mask = tmp_path / "images/a.tif", tmp_path / "masks/a.tif"
    for path, slices in (image, grey), (mask, ids):
        path.parent.mkdir()
        write_pages(path, slices)
    if kind:
        tifffile.imwrite(image, stored, metadata={"axes": axes}, **{kind: True})
    catalog, images, masks = read(tmp_path)
    assert catalog.channels == 1 + ("C" in axes)
    assert catalog.settings["data.value_range"] == (100, 4100)
    np.testing.assert_array_equal(masks, ids)
    assert greys(images, masks) == [[0], [51], [255]]

    open_volume(image).write_mask(ids, tmp_path / "out")
    with tifffile.TiffFile(tmp_path / "out.tif") as written:
        assert written.series[0].axes == axes.replace("C", "")
        np.testing.assert_array_equal(written.asarray().reshape(ids.shape), ids)


def test_a_stack_of_booleans_keeps_its_objects(tmp_path):
    is_object = random_ids(5, (6, 20, 24)) == 0
    for folder, values in {"images": is_object * np.uint8(99), "masks": is_object}.items():
        (tmp_path / folder).mkdir()
        tifffile.imwrite(tmp_path / folder / "a.tif", values)
    np.testing.assert_array_equal(read(tmp_path, num_classes=2)[2], is_object)


def test_a_stack_with_a_flat_mask_is_refused(tmp_path):
    for folder in "images", "masks":
        (tmp_path / folder).mkdir()
    write_pages(tmp_path / "images/a.tif", random_ids(255, (5, 20, 24)))
    Image.fromarray(random_ids(3, (20, 24))).save(tmp_path / "masks/a.png")
    assert is_volume(tmp_path / "images/a.tif")
    with pytest.raises(UserError, match=r"stack of 5 slices.*CYX"):
        read(tmp_path)


@pytest.mark.parametrize("kept", [900, 0])
def test_a_cut_off_scan_is_named(tmp_path, kept):
    path = tmp_path / "a.nii"
    save(path, np.zeros((9, 9, 9)))
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UserError, match=r"a\.nii cannot be read"):
        pixels(path, "per_file")


def test_a_missing_extra_gives_the_install_command(tmp_path, monkeypatch):
    write_scans(tmp_path, [IDS])
    monkeypatch.setitem(sys.modules, "nibabel", None)
    with pytest.raises(UserError, match=r"pip install '.\[medical\]'"):
        read(tmp_path)


def test_measuring_holds_few_volumes_at_a_time(tmp_path):
    values = random_ids(255, (128, 128, 64)).astype(np.float32)
    path = save(tmp_path / "a.nii", values)
    tracemalloc.start()
    try:
        measure_range([path] * 12, 1)
        assert tracemalloc.get_traced_memory()[1] < 6 * values.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("given", "found"), [(None, False), (True, None)])
def test_scans_are_mirrored_only_if_the_user_asks(tmp_path, given, found):
    catalog, *_ = read(write_scans(tmp_path, [IDS * 100]), flip=given)
    assert catalog.settings.get("data.flip") == found


def test_raw_counts_are_refused_by_a_range_in_hounsfield_units(tmp_path):
    with pytest.raises(UserError, match="Subtract 1024"):
        pixels(save(tmp_path / "a.nii", by_class(24, 980, 1064)), (-1024, 1500))


def test_a_scan_that_would_be_washed_out_is_refused_but_not_a_dim_or_blank_one(tmp_path):
    def read_scan(values):
        return pixels(save(tmp_path / "a.nii", values), (0, 1000))

    head = np.pad(np.linspace(300, 1000, 8000).reshape(20, 20, 20), 4)
    for factor in 5, 1 / 50:
        with pytest.raises(UserError, match="no contrast"):
            read_scan(head * factor)
    blank = np.random.default_rng(0).normal(4, 0.5, head.shape)
    assert [read_scan(each).max() for each in (head / 5, head * 1.5, head * 0)] == [51, 255, 0]
    assert read_scan(blank).max() <= 2


@pytest.mark.parametrize("slices", [3, 4])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_few_slices_that_were_saved_as_rgb_get_the_right_advice(tmp_path, slices):
    for folder, count in {"images": 255, "masks": 3}.items():
        (tmp_path / folder).mkdir()
        tifffile.imwrite(tmp_path / folder / "a.tif", random_ids(count, (slices, 20, 24)))
    with pytest.raises(UserError, match=r"three or four slices.*minisblack"):
        read(tmp_path)


def test_stacks_with_few_and_with_many_spots_share_a_range(tmp_path):
    paths = [str(tmp_path / f"{side}.tif") for side in (3, 9)]
    for path, side in zip(paths, (3, 9), strict=True):
        stack = np.random.default_rng(side).normal(100, 5, (5, 64, 64)).astype(np.uint16)
        stack[:, 9 : 9 + side, 9 : 9 + side] = 3000
        tifffile.imwrite(path, stack)
    assert measure_range(paths, 1)[1] == 3000
