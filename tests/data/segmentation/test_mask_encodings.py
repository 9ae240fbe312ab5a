"""One meaning of an id over a whole set, and the classes that the data states or shows."""

import io
import json
import re
import shlex

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageFilter

from nlnet.config import override
from nlnet.data import open_evaluation, read_catalog
from nlnet.data.readers import class_tables
from nlnet.data.source import IGNORED, Shard
from nlnet.errors import UserError
from tests.data.helpers import encoded
from tests.data.segmentation.downloads import config_for, save

BOX = np.zeros((32, 32), np.uint8)
BOX[3:13, 5:17] = 1
BOXES = BOX.copy()
BOXES[16:28, 16:30] = 2
WHITE_BOX = BOX * np.uint8(255)
BORDERED = BOX.copy()
BORDERED[13] = 255
BLACK, RED, GREEN, WHITE = (0, 0, 0), (128, 0, 0), (0, 128, 0), (255, 255, 255)
NAMES = ("background", "leaf", "crème")


def indexed(indices, *colors, **info):
    picture = Image.fromarray(indices.astype(np.uint8))
    picture.putpalette([value for color in colors for value in color])
    picture.info |= info
    return picture


def jpeg(values, quality=75):
    file = io.BytesIO()
    Image.fromarray(values).convert("RGB").save(file, "JPEG", quality=quality)
    return file.getvalue()


def white_is_zero(is_white):
    file = io.BytesIO()
    tifffile.imwrite(file, ~is_white, photometric="miniswhite")
    return file.getvalue()


def in_alpha(alpha, ink, ground):
    return np.dstack([np.where(alpha[..., None], ink, ground), alpha]).astype(np.uint8)


def blurred(values):
    return np.asarray(Image.fromarray(values).filter(ImageFilter.GaussianBlur(1.5)))


def write(root, *masks):
    for n, mask in enumerate(masks):
        save(root / f"images/{n}.png", BOX + np.uint8(n))
        save(root / f"masks/{n}.png", BOX if isinstance(mask, bytes) else mask)
        if isinstance(mask, bytes):
            (root / f"masks/{n}.png").write_bytes(mask)
    return root


def targets(root, **data):
    """Also holds the settings that a run stores to giving the same masks."""
    config = config_for("segment", root, val_fraction=0.0, **data)
    first = read_catalog(config)
    again = read_catalog(override(config, first.settings))
    assert again.class_names == first.class_names
    found = [each.splits["train"] for each in (first, again)]
    masks = [[split.target(i) for i in range(len(split))] for split in found]
    np.testing.assert_array_equal(*masks)
    return np.array(masks[0])


def offered(root, field, **data):
    """The value that the refusal gives for a field, as a shell would pass it on."""
    with pytest.raises(UserError) as refusal:
        targets(root, **data)
    [option] = shlex.split(re.search(rf"--config\.data\.{field}=\S+", str(refusal.value))[0])
    return option.partition("=")[2].split(",")


def scored(run_config, root, names):
    config = override(run_config, read_catalog(run_config).settings)
    split = open_evaluation(config, str(root), names, 3)
    return [mask for batch in split.evaluation_batches(4, Shard()) for mask in batch.targets]


BLACK_AND_WHITE = {
    "plain": [WHITE_BOX],
    "modes": [Image.fromarray(WHITE_BOX).convert(mode) for mode in ("1", "L", "RGB", "RGBA", "P")],
    "one of 0 and 1": [WHITE_BOX, WHITE_BOX, BOX],
    "16-bit": [BOX * np.uint16(65535), WHITE_BOX],
    "jpeg": [jpeg(WHITE_BOX), jpeg(WHITE_BOX, 40), WHITE_BOX],
    "white is zero": [white_is_zero(BOX == 1), BOX == 1],
    "booleans from tifffile": [white_is_zero(BOX == 0)],
    "white background at index 0": [indexed(BOX, WHITE, BLACK)],
    "adaptive": [indexed(1 - BOX, WHITE, BLACK), indexed(BOX, BLACK, WHITE)],
    "transparent": [indexed(BOX, BLACK, WHITE, transparency=0)],
    "alpha alone": [in_alpha(WHITE_BOX, BLACK, BLACK)],
    "black ink": [in_alpha(WHITE_BOX, BLACK, WHITE)],
    "alpha among greys": [
        in_alpha(WHITE_BOX, WHITE, WHITE),
        in_alpha(BOX | 255, 0, 0) | BOX[..., None] * 255,
    ],
    "red on black": [np.uint8([BLACK, RED])[BOX]],
}


@pytest.mark.parametrize("masks", BLACK_AND_WHITE.values(), ids=BLACK_AND_WHITE)
def test_two_classes_need_no_setting(tmp_path, masks):
    write(tmp_path, *masks)
    for data in ({}, {"num_classes": 2}):
        np.testing.assert_array_equal(targets(tmp_path, **data), [BOX] * len(masks))


def test_soft_edges_are_cut_at_128(tmp_path):
    soft = blurred(WHITE_BOX)
    np.testing.assert_array_equal(targets(write(tmp_path, soft, 0 * BOX)), [soft >= 128, 0 * BOX])


def test_an_alpha_mask_may_be_empty_or_full(tmp_path):
    alphas = [WHITE_BOX, 0 * BOX, BOX | 255]
    write(tmp_path, *(in_alpha(alpha, BLACK, BLACK) for alpha in alphas))
    np.testing.assert_array_equal(targets(tmp_path), np.array(alphas) // 255)


def test_a_border_of_255_is_ignored(tmp_path):
    void = BORDERED & 254 | BORDERED // 255
    expected = [np.where(mask == 255, IGNORED, mask.astype(int)) for mask in (BORDERED, void)]
    np.testing.assert_array_equal(targets(write(tmp_path, BORDERED, void)), expected)


@pytest.mark.parametrize("masks", [[BOX, BOX, WHITE_BOX], [WHITE_BOX, WHITE_BOX, BOXES]])
def test_255_that_may_be_either_is_refused(tmp_path, masks):
    assert offered(write(tmp_path, *masks), "mask_encoding") == ["ids"]
    assert IGNORED in targets(tmp_path, mask_encoding="ids")
    assert IGNORED not in targets(tmp_path, mask_encoding="threshold")


def test_classes_of_thin_lines_are_no_soft_edges(tmp_path):
    lines = 0 * BOX
    lines[:, 2::6] = 51, 102, 153, 204, 255
    assert len(offered(write(tmp_path, lines), "colors")) == 6


def test_a_stray_pixel_does_not_make_white_ignored(tmp_path):
    stray = WHITE_BOX.copy()
    stray[0, 0] = 1
    assert offered(write(tmp_path, WHITE_BOX, WHITE_BOX, stray), "mask_encoding")


@pytest.mark.parametrize("count", [None, 2, 3])
@pytest.mark.parametrize("levels", [(0, 1, 2), (0, 128, 255), (0, 255, 15)])
def test_jpegs_of_more_classes_are_refused(tmp_path, levels, count):
    write(tmp_path, jpeg(np.uint8(levels)[BOXES], 95))
    with pytest.raises(UserError, match=r"0\.png.*JPEG"):
        targets(tmp_path, num_classes=count)


@pytest.mark.parametrize("count", [None, 3])
@pytest.mark.parametrize(
    "masks",
    [
        [np.uint8([0, 206, 210])[BOXES]] * 2,
        [np.uint8([0, 128, 255])[BOXES]] * 2,
        [np.uint8([BLACK, GREEN, RED])[BOXES]] * 2,
        [indexed(BOXES, BLACK, RED, GREEN), indexed(2 - BOXES, GREEN, RED, BLACK)],
    ],
    ids=["greys", "greys with white", "colours", "palettes differ"],
)
def test_the_colours_that_a_refusal_offers_work(tmp_path, masks, count):
    colors = offered(write(tmp_path, *masks), "colors", num_classes=count)
    first, second = targets(tmp_path, colors=colors, num_classes=count)
    np.testing.assert_array_equal(first, second)
    assert [first[0, 0], {first[5, 5], first[20, 20]}] == [0, {1, 2}]


def test_ids_that_an_optimiser_put_in_a_palette_are_the_greys(tmp_path):
    write(tmp_path, BOXES, indexed(BOX, BLACK, (2, 2, 2)))
    np.testing.assert_array_equal(targets(tmp_path), [BOXES, 2 * BOX])


def test_later_palettes_follow_the_colours_of_the_run(tmp_path):
    run = config_for("segment", write(tmp_path / "a", indexed(BOXES, BLACK, RED, GREEN)))
    run.data.val_fraction = 0.0
    other = write(tmp_path / "b", indexed(BOX, BLACK, GREEN), BOXES)
    np.testing.assert_array_equal(scored(run, other, ("0", "1", "2")), [2 * BOX, BOXES])


@pytest.mark.parametrize(
    ("own", "others"),
    [
        (WHITE_BOX, [BOXES]),
        (BORDERED, [WHITE_BOX]),
        (BOX, [indexed(BOX, BLACK, RED), indexed(1 - BOX, RED, BLACK)]),
    ],
)
def test_masks_of_another_meaning_are_not_scored(tmp_path, own, others):
    run = config_for("segment", write(tmp_path / "a", own), val_fraction=0.0)
    with pytest.raises(UserError, match=r"b/masks/0\.png"):
        scored(run, write(tmp_path / "b", *others), ("0", "1"))


def test_every_mask_is_read_before_a_run(tmp_path):
    write(tmp_path, *[BOX] * 47, BOXES)
    assert len(read_catalog(config_for("segment", tmp_path)).class_names) == 3
    with pytest.raises(UserError, match=r"47\.png holds the ids 2"):
        read_catalog(config_for("segment", tmp_path, num_classes=2))


def test_a_gap_in_the_ids_needs_the_count(tmp_path):
    assert offered(write(tmp_path, np.uint8([0, 1, 4])[BOXES]), "num_classes") == ["5"]


def test_wide_ids_get_advice_that_merges_no_classes(tmp_path):
    write(tmp_path, np.uint16([0, 1, 65535])[BOXES])
    assert offered(tmp_path, "ignore_label") == ["65535"]
    with pytest.raises(UserError, match=r"number the classes from 0.* 0, 300, 400\.$"):
        targets(write(tmp_path, np.uint16([0, 300, 400])[BOXES]))


def test_ids_must_be_lossless_in_webp(tmp_path):
    write(tmp_path, encoded(BOXES, "WEBP", lossless=True))
    np.testing.assert_array_equal(targets(tmp_path), [BOXES])
    with pytest.raises(UserError, match="lossy WebP"):
        targets(write(tmp_path, encoded(BOXES, "WEBP")))


def test_format_1_reads_what_it_read(tmp_path):
    write(tmp_path, white_is_zero(BOX == 1), indexed(1 - BOX, WHITE, BLACK), WHITE_BOX)
    found = targets(tmp_path, mask_encoding="format1", num_classes=2)
    np.testing.assert_array_equal(found, [1 - BOX, 1 - BOX, BOX.astype(int) * IGNORED])
    write(tmp_path, *[indexed(BOX, BLACK, RED, transparency=0)] * 3)
    found = targets(tmp_path, mask_encoding="format1", colors=("#ffffff", "#800000"))
    np.testing.assert_array_equal(found, [BOX] * 3)


def test_arrays_follow_the_same_rules(tmp_path):
    for masks, expected in (WHITE_BOX, BOX), (BOXES, BOXES), (np.uint8([BLACK, RED])[BOX], BOX):
        np.savez(tmp_path / "a.npz", images=[np.dstack([BOX] * 3)], masks=[masks])
        np.testing.assert_array_equal(targets(tmp_path / "a.npz"), [expected])


TABLES = {
    "_classes.csv": "Pixel Value, Class\n0, background\n1, leaf\n2, crème",
    "class_dict.csv": "Key;;;\nname;r;g;b\r\n\nbackground;0;0;0\nleaf;128;0;0\ncrème;0;128;0",
    "class_names.txt": "__ignore__\nbackground\nleaf\ncrème\n",
    "labelmap.txt": "# label:color_rgb:parts\nbackground:0,0,0::\nleaf:128,0,0::\ncrème:0,128,0::",
    "dataset.json": json.dumps({"labels": {"crème": 2, "background": 0, "leaf": 1}}),
    "id2label.json": json.dumps(dict(enumerate(NAMES)), ensure_ascii=False),
}


@pytest.mark.parametrize("name", TABLES)
def test_class_tables_are_read_however_they_were_saved(tmp_path, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / name).write_bytes(TABLES[name].encode(encoding))
        assert class_tables.find(str(tmp_path)).names == NAMES


def test_a_line_of_a_table_is_never_passed_over(tmp_path):
    (tmp_path / "labelmap.txt").write_text("background:0,0::\nleaf:1,2,3::\nspot:4,5,6::")
    with pytest.raises(UserError, match="'background:0,0::' has no name and colour"):
        class_tables.find(str(tmp_path))


def test_files_that_are_no_class_table_are_passed_over(tmp_path):
    (tmp_path / "classes.txt").write_text("leaf\nspot")
    (tmp_path / "_classes.csv").write_text("filename, leaf, spot\na.jpg, 0, 1")
    (tmp_path / "dataset.json").write_text('{"labels": {"background": 0, "whole": [1, 2]}}')
    assert class_tables.find(str(tmp_path)) is None


def test_a_table_gives_names_and_colours_and_settings_win(tmp_path):
    write(tmp_path, np.uint8([BLACK, RED, GREEN])[BOXES], indexed(BOX, BLACK, GREEN))
    (tmp_path / "labelmap.txt").write_bytes(TABLES["labelmap.txt"].encode())
    np.testing.assert_array_equal(targets(tmp_path), [BOXES, 2 * BOX])

    def names(**data):
        return read_catalog(config_for("segment", tmp_path, val_fraction=0.0, **data)).class_names

    assert names() == NAMES
    assert names(class_names=("a", "b", "c")) == ("a", "b", "c")
    assert names(colors=("#008000", "#800000", "#000000")) == NAMES[::-1]
    for conflict in ({"num_classes": 4}, {"class_names": NAMES[::-1]}):
        with pytest.raises(UserError, match=r"labelmap\.txt gives the 3 classes"):
            names(**conflict)


def test_another_exports_ids_follow_the_runs_names(tmp_path):
    (write(tmp_path / "a", BOXES) / "class_names.txt").write_text("background\nleaf\nspot")
    (write(tmp_path / "b", BOX) / "class_names.txt").write_text("background\nspot")
    run = config_for("segment", tmp_path / "a", val_fraction=0.0)
    found = scored(run, tmp_path / "b", ("background", "leaf", "spot"))
    np.testing.assert_array_equal(found, [2 * BOX])


def test_format_1_reads_lossy_webp_but_no_jpeg(tmp_path):
    content = encoded(BOXES, "WEBP")
    found = targets(write(tmp_path, content), mask_encoding="format1", num_classes=9)
    np.testing.assert_array_equal(found, [np.asarray(Image.open(io.BytesIO(content)))[..., 0]])
    with pytest.raises(UserError, match="JPEG"):
        targets(write(tmp_path, jpeg(BOXES)), mask_encoding="format1", num_classes=9)


@pytest.mark.parametrize("odd", [BOXES, WHITE_BOX])
def test_one_jpeg_among_ids_hides_no_other_fault(tmp_path, odd):
    write(tmp_path, jpeg(odd), BOXES, BOXES, BOXES, BOXES[1:])
    with pytest.raises(UserError, match=r"(?s)(?=.*0\.png is a JPEG)(?=.*4\.png is 32×31)"):
        targets(tmp_path)
