import os

import pytest

from nlnet.data.readers.listing import find_splits, list_folders, list_images
from nlnet.errors import UserError
from tests import buckets
from tests.data.helpers import flat, write

IMAGES = ["a/A.JPG", "a/deep/er/é (1) [x].png", "a/no_suffix", "b/empty.jpeg", "b/phone.heic"]
CLUTTER = [".DS_Store", "a/._A.JPG", "a/.ipynb_checkpoints/A.png", "__MACOSX/a/A.png", "a/A.png~"]


@pytest.fixture
def tree(tmp_path):
    for name in IMAGES + CLUTTER:
        write(tmp_path / name, b"" if name.startswith("b/") else flat(0))
    for name in ("a/Thumbs.db", "a/notes.txt", "a/README"):
        write(tmp_path / name, b"Words.")
    return tmp_path


def test_every_image_counts_and_clutter_does_not(tree):
    assert list_images(tree) == [str(tree / name) for name in IMAGES]
    assert list(list_folders(tree)) == ["a", "b"]


def test_a_bucket_gives_the_same(tree, monkeypatch):
    buckets.mount(monkeypatch, "fsspec")
    root = f"{buckets.PREFIX}{tree}"
    assert list_images(root) == [f"{root}/{name}" for name in IMAGES]
    assert list_folders(root) == {"a": f"{root}/a", "b": f"{root}/b"}


def test_pipes_are_no_images_but_broken_links_are_reported(tmp_path):
    os.mkfifo(tmp_path / "cam.jpg")
    os.mkfifo(tmp_path / "no_suffix")
    os.symlink("cam.jpg", tmp_path / "linked.jpg")
    os.symlink("nowhere", tmp_path / "broken.jpg")
    assert list_images(tmp_path) == [str(tmp_path / "broken.jpg")]


def test_links_are_followed_but_not_in_circles_or_into_other_classes(tmp_path):
    cats = write(tmp_path / "data/cats/real/1.png", flat(0)).parent.parent
    write(tmp_path / "data/dogs/2.png", flat(0))
    write(tmp_path / "elsewhere/3.png", flat(0))
    links = {"again": "real", "up": "..", "real/back": "..", "self": "self"}
    for name, target in (links | {"far": "../../elsewhere", "4.png": "real/1.png"}).items():
        os.symlink(target, cats / name)
    assert list_images(cats) == [str(cats / name) for name in ("4.png", "far/3.png", "real/1.png")]


def test_split_folders_go_by_several_names(tmp_path):
    for name in ("Train", "validation", "TEST", "other"):
        (tmp_path / name).mkdir()
    found = {split: os.path.basename(path) for split, path in find_splits(tmp_path).items()}
    assert found == {"train": "Train", "val": "validation", "test": "TEST"}
    (tmp_path / "valid").mkdir()
    with pytest.raises(UserError, match="Keep one"):
        find_splits(tmp_path)
