import base64
import json
import os

import numpy as np
import pytest
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask

import nlnet.data
from nlnet.data.decoding import shapes
from nlnet.data.readers import annotation_files
from nlnet.errors import UserError
from tests import buckets
from tests.data.helpers import configure, encoded, photo, scored, turned, write

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")

HEIGHT, WIDTH = 24, 32
BOX = [5, 3, 17, 3, 17, 11, 5, 11]
ALL = [0, 0, WIDTH, 0, WIDTH, HEIGHT, 0, HEIGHT]


def box(inside=1, outside=0):
    ids = np.full((HEIGHT, WIDTH), outside)
    ids[3:11, 5:17] = inside
    return ids


def config(root, **data):
    return configure("segmentation", path=root, **data)


def read(root, **data):
    """The class names, and each image's split and mask."""
    catalog = nlnet.data.read_catalog(config(root, **data))
    return catalog.class_names, {
        os.path.relpath(each.name(i), root): (split, each.target(i))
        for split, each in catalog.splits.items()
        for i in range(len(each))
    }


def only_mask(root, **data):
    [(_, mask)] = read(root, val_fraction=0.0, **data)[1].values()
    return mask


def coco(root, annotations, names=("leaf", "spot"), file="a.json", image="a.png", **entry):
    """One image. An annotation is a segmentation of the first class, or all its fields."""
    if not entry.pop("exists", False):
        write(root / image, photo(seed=len(image)))
    fields = [
        a if isinstance(a, dict) and "counts" not in a else {"segmentation": a} for a in annotations
    ]
    content = {
        "images": [{"id": 0, "file_name": "a.png", "height": HEIGHT, "width": WIDTH} | entry],
        "annotations": [{"image_id": 0, "category_id": 1} | each for each in fields],
        "categories": [
            each if isinstance(each, dict) else {"id": id_, "name": each}
            for id_, each in enumerate(names, 1)
        ],
    }
    write(root / file, json.dumps(content).encode("utf-8-sig"))
    return root


def compressed(mask):
    rle = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    return rle | {"counts": rle["counts"].decode()}


def uncompressed(mask):
    edges = np.flatnonzero(np.diff(mask.T.ravel(), prepend=0, append=2))
    return {"size": mask.shape, "counts": np.diff(edges, prepend=0).tolist()}


@pytest.mark.parametrize(
    "segmentation",
    [
        [BOX],
        BOX,
        [list(map(str, BOX))],
        [np.reshape(BOX, (4, 2)).tolist()],
        [[20, 12, 9, 9], [1, 1], [], BOX],
        compressed(box()),
        uncompressed(box()),
    ],
)
def test_each_spelling_of_a_coco_segmentation_gives_its_pixels(tmp_path, segmentation):
    coco(tmp_path, [segmentation, [[20, 12, 9, 9]], []], file_name=r"D:\set\a.png", id="0")
    np.testing.assert_array_equal(only_mask(tmp_path), box())


def test_polygons_and_runs_are_those_of_pycocotools():
    random = np.random.default_rng(0)
    for size, low in [(40, -10)] * 50 + [(1100, 1040)] * 5:
        outline = random.uniform(low, size + 10, 14).round(1).tolist()
        [rle] = coco_mask.frPyObjects([outline], size, size + 3)
        runs = shapes.Runs.parse(rle | {"counts": rle["counts"].decode()})
        for region in (shapes.Polygons((shapes.coordinates(outline),)), runs):
            region.paint(ids := np.zeros((size, size + 3), np.int16), 1)
            assert np.array_equal(ids, coco_mask.decode(rle))


@pytest.mark.parametrize(
    ("other", "outside"),
    [
        ({"segmentation": [ALL], "category_id": 2}, 2),
        ({"segmentation": uncompressed(box(1, 1)), "iscrowd": 1}, -1),
        ({"segmentation": [], "bbox": [0, 0, WIDTH, HEIGHT]}, -1),
        ({"segmentation": [ALL], "category_id": 2, "iscrowd": 1, "attributes": {"occluded": 0}}, 2),
    ],
)
def test_larger_objects_crowds_and_boxes_lie_under_an_object(tmp_path, other, outside):
    np.testing.assert_array_equal(only_mask(coco(tmp_path, [[BOX], other])), box(1, outside))


def test_classes_are_matched_by_name_across_splits(tmp_path):
    project = {"id": 0, "name": "spot", "supercategory": "none"}
    leaf, spot = ({"name": name, "supercategory": "spot"} for name in ("leaf", "spot"))
    tables = {
        "train": [project, leaf | {"id": 1}, spot | {"id": 10}],
        "valid": [spot | {"id": 1}, leaf | {"id": 5}],
    }
    for split, names in tables.items():
        coco(tmp_path, [[BOX]], names, f"{split}/_annotations.coco.json", f"{split}/a.png")
    names, found = read(tmp_path)
    assert names == ("background", "leaf", "spot")
    np.testing.assert_equal(
        found, {"train/a.png": ("train", box()), "valid/a.png": ("val", box(2))}
    )


def test_cocos_own_layout_takes_the_instances(tmp_path):
    for split in ("train2017", "val2017"):
        for kind, annotations in (("instances", [[BOX]]), ("person_keypoints", [[ALL]])):
            coco(
                tmp_path,
                annotations,
                file=f"annotations/{kind}_{split}.json",
                image=f"{split}/a.png",
            )
    right = {"train2017/a.png": ("train", box()), "val2017/a.png": ("val", box())}
    np.testing.assert_equal(read(tmp_path)[1], right)


def test_a_photo_that_the_tool_did_not_turn_gets_an_upright_mask(tmp_path):
    write(tmp_path / "a.png", turned(photo()))
    coco(tmp_path, [compressed(np.rot90(box()))], height=WIDTH, width=HEIGHT, exists=True)
    np.testing.assert_array_equal(only_mask(tmp_path), box())
    np.testing.assert_array_equal(only_mask(coco(tmp_path, [[BOX]], exists=True)), box())


@pytest.mark.parametrize(
    ("annotation", "entry", "message"),
    [
        ({"bbox": [1, 1, 5, 5]}, {}, "boxes alone"),
        ([[*BOX, 4]], {}, "annotation number 1: Its 9 coordinates"),
        ([[*BOX, float("nan"), 1]], {}, "NaN"),
        ([[*BOX, 2e8, 3e8]], {}, "limit of 1,000,000"),
        ([[2, 2] * (shapes.MAX_POINTS + 1)], {}, "points, and the limit"),
        ([[0.1, 0.1, 0.9, 0.1, 0.5, 0.9]], {}, "from 0 to 1"),
        ([[*BOX, None, 1]], {}, "malformed"),
        ({"size": [HEIGHT, WIDTH], "counts": [5, 5]}, {}, "damaged"),
        ({"size": [HEIGHT, WIDTH], "counts": [-5, 773]}, {}, "damaged"),
        ({"size": [HEIGHT, WIDTH], "counts": "55"}, {}, "damaged"),
        ({"size": [HEIGHT, WIDTH], "counts": "5oo"}, {}, "damaged"),
        (compressed(box()[:20]), {}, "drawn for 32×20"),
        ({"segmentation": [BOX], "category_id": 9}, {}, "No category has the id 9"),
        ({"segmentation": [BOX], "image_id": 9}, {}, "No image has the id 9"),
        ([BOX], {"height": WIDTH, "width": HEIGHT}, "drawn for 24×32 pixels, but .* is 32×24"),
        ([BOX], {"height": 10**6, "width": 10**6}, "the limit is"),
        ([BOX], {"file_name": "b.png"}, "There is no image 'b.png'"),
    ],
)
def test_faulty_coco_entries_are_refused(tmp_path, annotation, entry, message):
    with pytest.raises(UserError, match=message):
        only_mask(coco(tmp_path, [annotation], **entry))


def test_json_past_the_limits_is_refused(tmp_path):
    with pytest.raises(UserError, match="nested deeper"):
        annotation_files.read_json(str(write(tmp_path / "a.json", b"[" * 10**6)))
    os.truncate(tmp_path / "a.json", annotation_files.MAX_BYTES + 1)
    with pytest.raises(UserError, match="the limit for such a file"):
        annotation_files.read_json(str(tmp_path / "a.json"))


def test_class_names_reorder_or_rename_but_never_shift(tmp_path):
    coco(tmp_path, [[BOX]])
    for names, right in (("spot background leaf", box(2, 1)), ("rest Blatt Fleck", box())):
        np.testing.assert_array_equal(only_mask(tmp_path, class_names=tuple(names.split())), right)
    for names in ("leaf spot", "background spot other"):
        with pytest.raises(UserError, match="class_names=background,leaf,spot"):
            only_mask(tmp_path, class_names=tuple(names.split()))


def test_a_run_keeps_its_ids_when_the_table_changes(tmp_path):
    settings = config(coco(tmp_path, [[BOX]]), val_fraction=0.0, layout="coco")
    first = nlnet.data.open_source(settings)
    manifest = first.manifest
    coco(tmp_path, [[ALL], {"segmentation": [BOX], "category_id": 2}], ("new", "leaf"))
    again = nlnet.data.open_source(settings, manifest, first.class_names)
    np.testing.assert_array_equal(scored(again.splits["train"])[0][1], box(1, -1))


def test_drawn_masks_are_cut_into_tiles(tmp_path):
    tiles = read(coco(tmp_path, [[BOX]]), tile_size=8, val_fraction=0.0)[1]
    np.testing.assert_array_equal(tiles["a.png (tile 5)"][1], box()[8:16, 8:16])


def labelme(root, figures, file="a.json", **fields):
    entries = [
        {"label": label, "shape_type": kind, "points": np.reshape(points, (-1, 2)).tolist()}
        | dict(more)
        for label, kind, points, *more in figures
    ]
    content = {"shapes": entries, "imagePath": r"..\old\b.png", "imageHeight": HEIGHT} | fields
    write(root / file, json.dumps(content | {"imageWidth": WIDTH}).encode())
    return root


def test_labelme_shapes_are_drawn_in_order_with_their_edges(tmp_path):
    patch = base64.b64encode(encoded(np.eye(3, dtype=np.uint8), "PNG")).decode()
    triangle = [2.5, 20.2, 12.7, 9.1, 40, 22.9]
    figures = [
        ("leaf", "rectangle", [16, 10, 5, 3]),
        ("spot", "circle", [20, 8, 23, 12]),
        ("__ignore__", "polygon", triangle),
        ("_background_", "rectangle", [6, 4, 7, 5]),
        ("spot", "mask", [30, -1, 32, 1], ("mask", patch)),
        ("leaf", "polygon", [40, 0, 50, 0, 50, 9]),
        ("stem", "line", [0, 0, 9, 9]),
        ("stem", "polygon", [0, 0, 9, 9]),
    ]
    write(labelme(tmp_path, figures) / "a.png", photo())
    picture = Image.fromarray(box().astype(np.int32))
    ImageDraw.Draw(picture).ellipse([15, 3, 25, 13], fill=2)
    ImageDraw.Draw(picture).polygon(triangle, fill=-1)
    right = np.array(picture)
    right[4:6, 6:8], right[0, 31] = 0, 2
    np.testing.assert_array_equal(only_mask(tmp_path), right)
    assert read(tmp_path, val_fraction=0.0)[0] == ("_background_", "leaf", "spot")


def test_labelme_images_are_found_by_path_or_inside_the_file(tmp_path):
    figures = [("leaf", "rectangle", [5, 3, 16, 10])]
    inside = base64.b64encode(encoded(photo(seed=1), "PNG")).decode()
    labelme(tmp_path, figures, "train/a.json")
    labelme(tmp_path, figures, "val/c.json", imagePath="c.png", imageData=inside)
    write(tmp_path / "pictures/b.png", photo())
    write(tmp_path / "labels.txt", b"__ignore__\n_background_\nspot\nleaf\n")
    splits = nlnet.data.read_catalog(config(tmp_path)).splits
    for seed, split in enumerate(("train", "val")):
        np.testing.assert_array_equal(splits[split].image(0), photo(seed=seed))
        np.testing.assert_array_equal(splits[split].target(0), box(2))


POLYGON = " ".join(map(str, (np.reshape(BOX, (4, 2)) / (WIDTH, HEIGHT)).ravel()))
YAML = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: [leaf, no]"


def yolo(root, text=YAML, line=f"1.0 {POLYGON}\r\n"):
    for seed, name in enumerate(("train/images/a", "train/images/b", "valid/images/a")):
        write(root / f"{name}.png", photo(seed=seed))
    write(root / "train/labels/a.txt", line.encode())
    write(root / "valid/labels/a.txt", f"0 {POLYGON}\n\n1 0.5 0.5 1 1".encode())
    write(root / "list.txt", b"./train/images/a.png\ndata\\train\\images\\b.png\n")
    write(root / "data.yaml", text.encode())
    return root


@pytest.mark.parametrize(
    "text",
    [
        YAML,
        "path: C:\\sets\\x\ntrain: [train/images]\nval: valid\ntest:\nnames:\n  1: no\n  0: leaf",
        "path: .\nTrain: list.txt\nValidation: /content/x/valid/images\nnames: [leaf, no]\n"
        "download: !!python/object/apply:sys.exit [1]",
    ],
)
def test_yolo_exports_load_wherever_they_were_made(tmp_path, text):
    names, found = read(yolo(tmp_path, text))
    assert names == ("background", "leaf", "no")
    right = {
        "train/images/a.png": ("train", box(2)),
        "train/images/b.png": ("train", box(0)),
        "valid/images/a.png": ("val", box(1, -1)),
    }
    np.testing.assert_equal(found, right)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"line": f"2 {POLYGON}"}, "line 1: The YAML file names no class 2"),
        ({"line": "0 5 3 17 3 17 11"}, "from 0 to 1"),
        (
            {"text": "train: train\nval: train\nnc: 2"},
            "valid/images/a.png has labels, but is in no",
        ),
        ({"text": "train: train\nval: [train, valid]\nnc: 2"}, "in both train and val"),
        ({"text": "a: &a [x, x]\nb: &b [*a, *a]\ntrain: train\nnames: *b"}, "names must be a list"),
        ({"text": "train: gone\nnames: [a]"}, "train: gone, which is not in"),
    ],
)
def test_faulty_yolo_data_is_refused(tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        read(yolo(tmp_path, **change))


@pytest.mark.parametrize("layout", ["coco", "labelme", "yolo"])
def test_annotations_load_from_a_bucket(tmp_path, monkeypatch, layout):
    buckets.mount(monkeypatch, "fsspec")
    if layout == "yolo":
        yolo(tmp_path, line=f"0 {POLYGON}")
    elif layout == "coco":
        coco(tmp_path, [[BOX]], file="annotations/a.json", image="images/a.png")
    else:
        write(labelme(tmp_path, [("leaf", "rectangle", [5, 3, 16, 10])]) / "a.png", photo())
    catalog = nlnet.data.read_catalog(config(f"{buckets.PREFIX}{tmp_path}", val_fraction=0.0))
    np.testing.assert_array_equal(catalog.splits["train"].target(0), box())
