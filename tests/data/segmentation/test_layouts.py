import os
import re

import numpy as np
import pytest

import nlnet.config
from nlnet.config.fields import UNETS
from nlnet.data import open_evaluation, read_catalog
from nlnet.data.source import IGNORED
from nlnet.errors import UserError
from tests.data.helpers import scored
from tests.data.segmentation import downloads
from tests.data.segmentation.downloads import config_for

CONFIGS = ("segment", "rectangles", "voc", "carla", "inria", "landcoverai", "covid_ct")


def names(catalog):
    return {
        split: [os.path.basename(examples.name(i)) for i in range(len(examples))]
        for split, examples in catalog.splits.items()
    }


def assert_masks_fit_images(catalog, factor=10):
    for examples in catalog.splits.values():
        for i in range(len(examples)):
            np.testing.assert_array_equal(examples.image(i)[..., 0], examples.target(i) * factor)


@pytest.mark.parametrize("name", CONFIGS)
def test_config_has_the_papers_recipe_for_every_model(name):
    assert nlnet.config.load(name).model.name == "tsc_net"
    for variant in UNETS:
        config = nlnet.config.load(f"{name}:{variant}")
        train, data = config.train, config.data
        assert config.model.name == variant
        assert (train.optimizer, train.schedule) == ("adadelta", "constant")
        assert (train.learning_rate, train.momentum, train.weight_decay) == (1, 0.9, 0)
        assert (train.batch_size, train.epochs, data.image_size) == (4, 100, 256)
        assert (data.flip is not False, data.scale, data.color_jitter) == (name == "segment", 1, 0)


def test_voc_follows_its_lists_and_ignores_borders(tmp_path):
    catalog = read_catalog(config_for("voc", downloads.write_voc(tmp_path)))
    assert names(catalog)["val"] == ["2007_000004.jpg", "2007_000005.jpg", "2007_000006.jpg"]
    assert len(catalog.splits["train"]) == 4
    assert (len(catalog.class_names), catalog.class_names[15]) == (21, "person")
    mask = catalog.splits["train"].target(2)
    assert (mask[0] == IGNORED).all()
    np.testing.assert_array_equal(mask[1:], downloads.random_ids(21, (14, 16), 2)[1:])


def test_voc_refuses_an_id_in_both_lists_or_without_a_mask(tmp_path):
    year = downloads.write_voc(tmp_path) / "VOCdevkit/VOC2012"
    (year / "ImageSets/Segmentation/val.txt").write_text("2007_000001\n2008_000001\n")
    with pytest.raises(UserError, match=r"(?s)2007_000001 is in both.*2008_000001\.png"):
        read_catalog(config_for("voc", tmp_path))


def test_carla_reads_the_red_channel_and_keeps_drives_together(tmp_path):
    catalog = read_catalog(config_for("carla", downloads.write_carla(tmp_path), val_fraction=0.5))
    train, val = names(catalog)["train"], names(catalog)["val"]
    assert len(train) + len(val) == 48
    assert not {name[:2] for name in train} & {name[:2] for name in val}
    assert_masks_fit_images(catalog)


def test_inria_has_buildings_as_class_1_and_validates_on_the_first_five(tmp_path):
    catalog = read_catalog(config_for("inria", downloads.write_inria(tmp_path), tile_size=10))
    assert {name.split()[0] for name in names(catalog)["val"]} == {"austin1.tif", "tyrol-w5.tif"}
    assert {split: len(found) for split, found in catalog.splits.items()} == {"train": 12, "val": 8}
    assert_masks_fit_images(catalog)


def test_landcoverai_counts_the_partial_tiles_that_it_drops(tmp_path):
    catalog = read_catalog(config_for("landcoverai", downloads.write_landcoverai(tmp_path)))
    ids = {
        split: [np.unique(examples.target(i)).tolist() for i in range(len(examples))]
        for split, examples in catalog.splits.items()
    }
    assert ids == {"train": [[0], [4]], "val": [[3]], "test": [[1]]}
    assert_masks_fit_images(catalog)
    with pytest.raises(UserError, match=r"data\.tile_size=512"):
        read_catalog(config_for("landcoverai", tmp_path, tile_size=256))


@pytest.mark.parametrize(
    ("line", "cause"),
    [("M-33-7-A-d-2-3_9", "tile 9 of"), ("N-1_0", "tiles of N-1"), ("oops", "lists 'oops'")],
)
def test_landcoverai_refuses_a_tile_that_is_not_there(tmp_path, line, cause):
    (downloads.write_landcoverai(tmp_path) / "val.txt").write_text(line)
    with pytest.raises(UserError, match=cause):
        read_catalog(config_for("landcoverai", tmp_path))


def test_covid_ct_gives_the_same_from_both_layouts(tmp_path):
    zenodo, kaggle = (
        read_catalog(config_for("covid_ct", downloads.write_covid_ct(tmp_path / str(flag), flag)))
        for flag in (False, True)
    )
    assert zenodo.channels == 1
    assert sum(map(len, zenodo.splits.values())) == 30
    assert_masks_fit_images(zenodo, factor=51)
    for split, examples in zenodo.splits.items():
        assert len(kaggle.splits[split]) == len(examples)
        for i in range(len(examples)):
            np.testing.assert_array_equal(kaggle.splits[split].image(i), examples.image(i))
            np.testing.assert_array_equal(kaggle.splits[split].target(i), examples.target(i))


def test_covid_ct_keeps_patients_together(tmp_path):
    downloads.write_covid_ct(tmp_path)
    for fraction in (0.2, 0.5, 0.7):
        found = names(read_catalog(config_for("covid_ct", tmp_path, val_fraction=fraction)))
        train, val = ({re.match(r"\D+\d+", name)[0] for name in found[s]} for s in ("train", "val"))
        assert len(train) + len(val) == len(train | val) == 8


def test_covid_ct_names_a_scan_that_the_table_lacks(tmp_path):
    table = downloads.write_covid_ct(tmp_path, kaggle=True) / "metadata.csv"
    table.write_text("\n".join(table.read_text().splitlines()[:-1]))
    with pytest.raises(UserError, match=r"names no mask for .*4_85506_1-dcm"):
        read_catalog(config_for("covid_ct", tmp_path))


@pytest.mark.parametrize(
    ("name", "levels"),
    [
        ("voc", ["VOCdevkit", "VOCdevkit/VOC2012/", "VOCdevkit/VOC2012/JPEGImages"]),
        ("inria", ["AerialImageDataset", "AerialImageDataset/train"]),
        ("landcoverai", ["images"]),
        ("covid_ct", ["COVID-19-CT-Seg_20cases"]),
        ("carla", []),
    ],
)
def test_any_level_of_the_download_will_do(tmp_path, name, levels):
    root = getattr(downloads, f"write_{name}")(tmp_path / "download [1]")
    expected = names(read_catalog(config_for(name, root)))
    for path in (tmp_path, *(f"{root}/{level}" for level in levels)):
        assert names(read_catalog(config_for(name, path))) == expected
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match=r"Found no .*empty"):
        read_catalog(config_for(name, tmp_path / "empty"))


@pytest.mark.parametrize(
    ("name", "write", "table"),
    [
        ("voc", downloads.write_voc, "VOCdevkit/VOC2012/ImageSets/Segmentation/train.txt"),
        ("landcoverai", downloads.write_landcoverai, "train.txt"),
        ("covid_ct", lambda root: downloads.write_covid_ct(root, kaggle=True), "metadata.csv"),
    ],
)
def test_lists_may_be_saved_in_any_usual_way(tmp_path, name, write, table):
    config = config_for(name, write(tmp_path))
    expected = names(read_catalog(config))
    lines = (tmp_path / table).read_text().splitlines()
    for text in (
        "\r\n".join(lines) + "\r\n",
        "\ufeff" + "\n".join(lines),
        "\n" + " \n\n".join(reversed(lines)).replace(",", ";") + "\n\n",
    ):
        (tmp_path / table).write_bytes(text.encode())
        assert names(read_catalog(config)) == expected


def test_other_data_may_come_in_the_runs_layout_or_as_images_and_masks(tmp_path):
    config, classes = config_for("covid_ct", "elsewhere", image_size=8), ("a", "b", "c", "d")
    scans, pictures = downloads.write_covid_ct(tmp_path / "a"), downloads.write_own(tmp_path / "b")
    assert len(open_evaluation(config, str(scans), classes, 1)) == 30
    assert scored(open_evaluation(config, str(pictures), classes, 1))[9][0].shape == (8, 8, 1)
