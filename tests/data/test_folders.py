import os
import shutil

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from nlnet.data import Shard, explained_errors, open_evaluation, open_source, read_catalog
from nlnet.data.decoding.images import read_image
from nlnet.data.preprocess import Preprocess
from nlnet.data.readers import classes
from nlnet.errors import UserError
from tests.data.helpers import configure, encoded, flat, photo, scored, take, turned, write


def make(folder, *names):
    for name in names:
        write(folder / name, flat(0))
    return folder


def contents(catalog, root):
    return {
        split: {os.path.relpath(each.name(n), root): each.target(n) for n in range(len(each))}
        for split, each in catalog.splits.items()
    }


def test_ids_follow_the_training_names(tmp_path):
    make(tmp_path, "Train/a/1.png", "Train/é/1.png", "valid/e\u0301/2.png", "test/unlabelled.png")
    write(tmp_path / "Train/docs/notes.txt")
    catalog = read_catalog(configure(path=tmp_path))
    assert catalog.class_names == ("a", "é")
    assert contents(catalog, tmp_path) == {
        "train": {"Train/a/1.png": 0, "Train/é/1.png": 1},
        "val": {"valid/e\u0301/2.png": 1},
    }


def test_the_made_split_stays_put_when_the_folder_moves_and_grows(tmp_path):
    first = make(tmp_path / "first", *(f"{name}/{n}.png" for name in "bc" for n in range(20)))
    second = make(shutil.copytree(first, tmp_path / "second"), "a/0.png", "b/new.png")
    before, after = (contents(read_catalog(configure(path=at)), at) for at in (first, second))
    assert len(before["train"].keys() | before["val"].keys()) == 40
    assert len(before["train"]) + len(before["val"]) == 40
    assert all(before[split].keys() <= after[split].keys() for split in ("train", "val"))


def test_classes_may_be_named_like_splits_and_val_may_be_empty(tmp_path):
    vehicles = make(tmp_path / "vehicles", "car/1.png", "train/1.png")
    assert read_catalog(configure(path=vehicles, val_fraction=0.0)).class_names == ("car", "train")
    split = make(tmp_path / "split", *(f"train/{name}/{n}.png" for name in "ab" for n in range(9)))
    (split / "val").mkdir()
    splits = open_source(configure(path=split)).splits
    assert {name: len(each) for name, each in splits.items()} == {"train": 18}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/a/1.png", "train/b/1.png", "val/c/1.png"], "val has the class 'c'"),
        (["train/.hidden/1.png", "val/a/1.png"], "no training images"),
        (["val/a/1.png", "test/a/1.png"], "none named train"),
        (["a/1.png", "b/1.png", "stray.png"], "stray.png is in no class folder"),
        (["a/1.png"], "has 1"),
        (["a/1.png", "b/1.png", "c/1.png", "d/1.png"], "2 to 3 classes"),
        ([], "no folder or file"),
    ],
)
def test_layouts_that_are_refused(names, message, tmp_path, monkeypatch):
    monkeypatch.setattr(classes, "MAX_CLASSES", 3)
    with pytest.raises(UserError, match=message):
        open_source(configure(path=make(tmp_path / "data", *names)))


def test_other_data_is_matched_by_name(tmp_path):
    make(tmp_path, "a/1.png", "c/1.png")
    split = open_evaluation(configure(), tmp_path, ("c", "b", "a"), 3)
    assert [label for _, label in scored(split)] == [2, 0]
    with pytest.raises(UserError, match="the class 'c'"):
        open_evaluation(configure(), tmp_path, ("a", "b"), 3)


def test_odd_files_give_the_clean_picture_in_training_and_evaluation(tmp_path):
    picture = photo()
    files = {
        "clean.jpg": encoded(picture, "JPEG", quality=98, subsampling=0),
        "cmyk.jpg": encoded(Image.fromarray(picture).convert("CMYK"), "JPEG", quality=98),
        "png.JPEG": encoded(picture, "PNG"),
        os.fsdecode(b"turned \xe9 [1].jpg"): turned(picture),
    }
    paths = [write(tmp_path / str(n) / name, data) for n, (name, data) in enumerate(files.items())]
    config = configure(path=tmp_path, val_fraction=0.0, eval_crop=0.875)
    source = open_source(config)
    assert source.needs_python
    views = [Preprocess.from_config(config).array(read_image(path)) for path in paths]
    np.testing.assert_array_equal([image for image, _ in scored(source.splits["train"])], views)
    (batch,) = take(source.splits["train"], 1)
    np.testing.assert_array_equal(batch["image"][np.argsort(batch["label"])], views)
    assert np.ptp(views, axis=0).max() <= 2


def test_a_bad_file_is_named_before_the_run_but_only_if_it_is_needed(tmp_path):
    make(tmp_path, "train/a/1.png", "train/b/1.png", "val/a/1.png")
    write(tmp_path / "train/a/empty.jpg")
    source = open_source(configure(path=tmp_path))
    assert len(scored(source.splits["val"])) == 1
    with pytest.raises(UserError, match=r"empty.jpg is empty"):
        source.check()


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_damage_that_only_decoding_shows_is_named_too(format, tmp_path):
    content = bytearray(encoded(photo(), format))
    start = content.index(b"\xff\xc4" if format == "JPEG" else b"IDAT") + 5
    content[start : start + 16] = b"\xfe" * 16
    write(tmp_path / "a/good.jpg", encoded(photo(), "JPEG"))
    write(tmp_path / "b/bäd.jpg", bytes(content))
    split = open_source(configure(path=tmp_path, val_fraction=0.0)).splits["train"]
    split.check()
    with pytest.raises(UserError, match=r"Cannot read .*bäd.jpg"):
        scored(split, batch_size=1)
    with pytest.raises(UserError, match=r"Cannot read .*bäd.jpg"), explained_errors():
        next(iter(split.training_dataset(0, Shard())))


def test_other_errors_pass():
    with pytest.raises(tf.errors.InvalidArgumentError), explained_errors():
        tf.reshape([1, 2], [3])
