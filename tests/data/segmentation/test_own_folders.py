import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image

from nlnet.data import open_evaluation, read_catalog
from nlnet.data.source import IGNORED
from nlnet.errors import UserError
from tests.data.segmentation.downloads import (
    config_for,
    random_ids,
    save,
    save_pair,
    with_palette,
    write_own,
)

COLORS = np.array([[0, 0, 0], [128, 0, 64], [0, 255, 16], [9, 9, 9]], np.uint8)
HEX = ("#000000", "#800040", "#00FF10", "#090909")


def read(path, **data):
    return read_catalog(config_for("segment", path, **{"num_classes": 3} | data))


def sizes(catalog):
    return {split: len(examples) for split, examples in catalog.splits.items()}


def only_target(root, mask, suffix="png", **data):
    save_pair(root / "images/a.png", root / f"masks/a.{suffix}", random_ids(3), mask)
    return read(root, val_fraction=0.0, **data).splits["train"].target(0)


def test_given_splits_are_kept(tmp_path):
    for folder, count in {"Train": 3, "valid": 2, "test": 1}.items():
        write_own(tmp_path / folder, count)
    assert sizes(read(tmp_path)) == {"train": 3, "val": 2, "test": 1}
    shutil.rmtree(tmp_path / "test/masks")
    assert sizes(read(tmp_path)) == {"train": 3, "val": 2}
    shutil.rmtree(tmp_path / "valid")
    (tmp_path / "val").mkdir()
    assert sizes(read(tmp_path)) == {"train": 3}


def test_splits_may_be_inside_images_and_masks(tmp_path):
    for name in ("train/a", "train/b", "train/c", "val/a"):
        save_pair(tmp_path / f"images/{name}.png", tmp_path / f"masks/{name}.png", random_ids(3))
    assert sizes(read(tmp_path, val_fraction=0.99)) == {"train": 3, "val": 1}


def test_made_split_stays_put_when_files_are_added_or_moved(tmp_path):
    def held_out(root):
        val = read(root).splits["val"]
        return {int(val.name(i).rpartition("/")[2][:-4]) for i in range(len(val))}

    few, many = held_out(write_own(tmp_path / "a", 20)), held_out(write_own(tmp_path / "b", 40))
    assert few == {n for n in many if n < 20}
    assert few < many


def test_pairs_are_found_among_clutter_and_other_suffixes(tmp_path):
    pairs = {"é [1].v2.BMP": "e\u0301 [1].v2.png", "x/b.png": "x/b_mask.tif", "b.png": "b.gif"}
    for n, (image, mask) in enumerate(pairs.items()):
        ids = random_ids(3, seed=n)
        save_pair(tmp_path / "Images" / image, tmp_path / "Masks" / mask, ids)
    save(tmp_path / "Masks/b.gif", with_palette(ids), optimize=False)
    for clutter in ("Images/.DS_Store", "Masks/._b.png", "Masks/Thumbs.db", "Images/notes.txt"):
        (tmp_path / clutter).write_text("clutter")
    train = read(tmp_path, val_fraction=0.0).splits["train"]
    assert len(train) == 3
    for i in range(3):
        np.testing.assert_array_equal(train.image(i)[..., 0], train.target(i) * 10)


def test_images_may_have_any_number_of_bands(tmp_path):
    write_own(tmp_path, 1)
    (tmp_path / "images/0.png").unlink()
    bands = random_ids(255, (12, 16, 6))
    tifffile.imwrite(tmp_path / "images/0.tif", bands, photometric=1, planarconfig="contig")
    catalog = read(tmp_path, val_fraction=0.0)
    assert catalog.channels == 6
    np.testing.assert_array_equal(catalog.splits["train"].image(0), bands)


@pytest.mark.parametrize(
    ("encode", "suffix"),
    [
        (with_palette, "png"),
        (lambda ids: ids.astype(np.uint16), "png"),
        (lambda ids: np.dstack([ids] * 3), "png"),
        (lambda ids: np.dstack([ids] * 3 + [0 * ids + 255]), "png"),
        (lambda ids: np.dstack([ids, 0 * ids + 255]), "png"),
        (lambda ids: ids.astype(np.float32), "tif"),
    ],
    ids=["palette", "16-bit", "rgb", "rgba", "grey and alpha", "float"],
)
def test_masks_give_their_stored_ids(tmp_path, encode, suffix):
    ids = random_ids(3)
    ids[0, 0] = 255
    target = only_target(tmp_path, encode(ids), suffix)
    assert target.dtype == np.int16
    np.testing.assert_array_equal(target, np.where(ids == 255, IGNORED, ids.astype(int)))


def test_one_bit_masks_are_two_classes(tmp_path):
    ids = random_ids(2)
    np.testing.assert_array_equal(only_target(tmp_path, ids == 1, num_classes=2), ids)


@pytest.mark.parametrize("data", [{"num_classes": None}, {"num_classes": 2, "ignore_label": -1}])
def test_black_and_white_masks_are_never_all_background(tmp_path, data):
    ids = random_ids(2)
    for n in range(40):  # Nearly all are empty, as where the foreground is rare.
        mask = ids * np.uint8(255 * (n == 17))
        save_pair(tmp_path / f"images/{n}.png", tmp_path / f"masks/{n}.png", ids, mask)
    with pytest.raises(UserError, match=r"17\.png, hold only 0 and 255, but .* 3 classes"):
        read(tmp_path)
    train = read(tmp_path, val_fraction=0.0, **data).splits["train"]
    [index] = [i for i in range(40) if train.name(i).endswith("/17.png")]
    np.testing.assert_array_equal(train.target(index), ids)


def test_white_is_not_ignored_in_validation_masks_alone(tmp_path):
    write_own(tmp_path / "train", classes=2)
    ids = random_ids(2)
    save_pair(tmp_path / "val/images/a.png", tmp_path / "val/masks/a.png", ids, ids * 255)
    with pytest.raises(UserError, match=r"val/masks/a\.png, hold only 0 and 255"):
        read(tmp_path, num_classes=2)


def test_255_stays_ignored_beside_a_rare_class(tmp_path):
    for n in range(40):
        mask = np.array([[0, 255, n == 17]], np.uint8)
        save_pair(tmp_path / f"images/{n}.png", tmp_path / f"masks/{n}.png", 0 * mask, mask)
    train = read(tmp_path, num_classes=2, val_fraction=0.0).splits["train"]
    assert train.target(0).tolist() == [[0, IGNORED, 0]]


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_colours_become_ids_by_the_table(tmp_path, mode):
    ids = random_ids(4)
    mask = Image.fromarray(COLORS[ids]).convert(mode, palette=Image.Palette.ADAPTIVE)
    expected = np.where(ids == 3, IGNORED, ids.astype(int))
    np.testing.assert_array_equal(only_target(tmp_path, mask, colors=HEX), expected)
    np.testing.assert_array_equal(only_target(tmp_path, mask, colors=HEX, num_classes=None), ids)
    with pytest.raises(UserError, match=r"a\.png has colours that data\.colors lacks: #090909"):
        only_target(tmp_path, mask, colors=HEX[:3])


@pytest.mark.parametrize("num_classes", [None, 3])
def test_colours_without_a_table_are_listed(tmp_path, num_classes):
    with pytest.raises(UserError, match=r"data\.colors") as refusal:
        only_target(tmp_path, COLORS[random_ids(3)], num_classes=num_classes)
    assert all(color.lower() in str(refusal.value) for color in HEX[:3])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda root: (root / "masks/3.png").unlink(), r"images/3\.png has no mask"),
        (lambda root: (root / "images/3.png").unlink(), r"masks/3\.png has no image"),
        (lambda root: save(root / "images/3.jpg", random_ids(3)), r"3\.jpg, .*3\.png"),
        (lambda root: (root / "images/3.png").write_bytes(b""), r"3\.png is empty"),
        (lambda root: save(root / "masks/3.png", random_ids(3), format="JPEG"), r"3\.png is a JP"),
        (lambda root: save(root / "masks/3.png", random_ids(3, (16, 12))), r"3\.png is 12×16, but"),
        (lambda root: save(root / "masks/3.png", random_ids(5)), r"3\.png holds the ids 3, 4"),
        (lambda root: shutil.rmtree(root / "masks"), "has no masks folder"),
    ],
)
def test_faults_are_refused_before_training(tmp_path, damage, cause):
    damage(write_own(tmp_path))
    with pytest.raises(UserError, match=cause):
        read(tmp_path)
    with pytest.raises(UserError, match=cause):
        open_evaluation(config_for("segment", ""), str(tmp_path), ("a", "b", "c"), 3)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"class_names": ("a", "b")}, "3 different names"),
        ({"class_names": ("a", "b", "a")}, "3 different names"),
        ({"colors": ("red", "green", "blue")}, "#rrggbb, not 'red'"),
        ({"colors": HEX[:2]}, "3 different colours"),
        ({"val_fraction": 0.9999, "stratify": False}, "none is left to train on"),
    ],
)
def test_settings_that_do_not_fit_are_refused(tmp_path, data, cause):
    with pytest.raises(UserError, match=cause):
        read(write_own(tmp_path), **data)


def test_class_names_give_the_count(tmp_path):
    names = ("sky", "road", "car")
    assert read(write_own(tmp_path), num_classes=None, class_names=names).class_names == names
    assert read(tmp_path).class_names == ("0", "1", "2")


def test_unsplit_folder_is_scored_whole(tmp_path):
    config = config_for("segment", "elsewhere", tile_size=8)
    assert len(open_evaluation(config, str(write_own(tmp_path)), ("a", "b", "c"), 3)) == 10 * 4
