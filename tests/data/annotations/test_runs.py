"""A run on a CSV file, a tool's export or patterns goes on whatever happens to the folder."""

import json
import shutil

import pytest

import nlnet.config
from nlnet.data import open_source, read_catalog
from nlnet.errors import UserError
from tests.data.helpers import configure, noise, write

NAMES = [f"{n}.png" for n in range(6)]


def write_csv(root):
    lines = "".join(f"{name},{'ab'[n % 2]}\n" for n, name in enumerate(NAMES))
    write(root / "labels.csv", f"file,label\n{lines}".encode())
    return configure(path=root)


def write_coco(root, names=NAMES, outline=((1, 1, 6, 1, 6, 6),)):
    ids = range(len(names))
    content = {
        "images": [{"id": n, "file_name": names[n]} for n in ids],
        "categories": [{"id": 1, "name": "leaf"}],
        "annotations": [{"image_id": n, "category_id": 1, "segmentation": outline} for n in ids],
    }
    write(root / "labels.json", json.dumps(content).encode())
    return configure("segmentation", path=root)


def write_masks(root):
    for name in NAMES:
        write(root / "masks" / name, noise(8, 8)[..., 0] % 2)
    return configure("segmentation", path=root)


def write_masks_for_patterns(root):
    settings = {"data.images": "images/*.png", "data.masks": "masks/*.png"}
    return nlnet.config.override(write_masks(root), settings)


def write_images(root, names=NAMES):
    for n, name in enumerate(names):
        write(root / name, noise(8, 8, n))


def change_suffixes(root):
    for path in list(root.glob("*/*.png")):
        path.rename(path.with_suffix(".jpeg"))


def add_a_backup(root):
    shutil.copytree(root, root.parent / "copy").rename(root / "backup")


def rename_the_folder(root):
    (root / "images").rename(root / "photos")


def rename_the_labels(root):
    for path in list(root.glob("labels.*")):
        path.rename(path.with_stem("final"))


@pytest.mark.parametrize(
    "change", [change_suffixes, add_a_backup, rename_the_folder, rename_the_labels]
)
@pytest.mark.parametrize("prepare", [write_csv, write_coco, write_masks, write_masks_for_patterns])
def test_a_run_keeps_its_examples_and_their_sides(prepare, change, tmp_path):
    write_images(tmp_path / "data/images")
    config = prepare(tmp_path / "data")
    first = open_source(config)
    change(tmp_path / "data")
    stored = nlnet.config.override(config, first.settings)
    again = open_source(stored, first.manifest, first.class_names)
    for split in ("train", "val"):
        assert again.manifest.digest(split) == first.manifest.digest(split)


def test_one_coco_file_keeps_the_splits_of_its_images_folders(tmp_path):
    names = [f"{'val' if n < 4 else 'train'}/{name}" for n, name in enumerate(NAMES)]
    write_images(tmp_path, names)
    assert read_catalog(write_coco(tmp_path, names)).summary.startswith("Examples: 2 train, 4 val")


def test_a_splits_damaged_file_is_not_passed_over(tmp_path):
    write_images(tmp_path / "train", ["a b.png"])
    write_coco(tmp_path / "train", ["/data/local-files/?d=train/a%20b.png"])
    config = configure("segmentation", path=tmp_path, val_fraction=0.0)
    assert len(read_catalog(config).splits["train"]) == 1
    write(tmp_path / "valid/labels.json", b'{"info"')
    with pytest.raises(UserError, match="not valid JSON"):
        read_catalog(config)


def test_exports_side_by_side_each_mean_their_own_images(tmp_path):
    for task in "ab":
        write_images(tmp_path / task / "images")
        write_coco(tmp_path / task / "annotations")
    catalog = read_catalog(configure("segmentation", path=tmp_path))
    assert sum(map(len, catalog.splits.values())) == 12


@pytest.mark.parametrize("outline", [(), ((1, 1, 6, 1, 6, 6),)])
def test_annotations_beside_masks_that_add_nothing_are_no_second_reading(outline, tmp_path):
    write_images(tmp_path / "images")
    write_images(tmp_path / "test", ["unlabelled.png"])
    write_coco(tmp_path, [f"images/{name}" for name in NAMES], outline)
    assert read_catalog(write_masks(tmp_path)).settings["data.layout"] == "folders"
