from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from nlnet.errors import UserError
from nlnet.serving import Predictor
from tests.serving.runs import NAMES, photo, save, trained

IMAGES = [photo(20 + n, 41 - 3 * n, seed=n) for n in range(7)]


@pytest.fixture
def case(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("case", ["labels", "masks"], indirect=True)
def test_paths_pil_images_and_arrays_get_what_the_evaluation_scores(case, tmp_path):
    given = [save(tmp_path / "a.png", IMAGES[0]), Image.fromarray(IMAGES[1]), *IMAGES[2:]]
    result = case.predictor.predict(given)
    assert list(result) == ["classes", "probabilities"]
    for image, classes, probabilities in zip(IMAGES, *result.values(), strict=True):
        expected = case.probabilities(image)
        np.testing.assert_allclose(probabilities, expected, atol=1e-4, strict=True)
        np.testing.assert_array_equal(classes, expected.argmax(axis=-1))
    assert case.predictor.class_names == list(NAMES)
    inputs = photo(16, 16)[None]
    np.testing.assert_allclose(case.predictor.model(inputs), case.model(inputs), atol=1e-4)


@pytest.mark.parametrize("case", ["labels", "masks", "tiles"], indirect=True)
def test_tta_is_the_mean_with_the_mirror_image_and_top_k_its_ranking(case):
    images = [*IMAGES[:2], photo(50, 70)]
    plain = case.predictor.predict(images)["probabilities"]
    mirrored = case.predictor.predict([image[:, ::-1] for image in images])["probabilities"]
    result = case.predictor.predict(images, top_k=2, tta=True)
    for index, (one, other) in enumerate(zip(plain, mirrored, strict=True)):
        mean = result["probabilities"][index]
        other = other if other.ndim == 1 else other[:, ::-1]
        np.testing.assert_allclose(mean, (one + other) / 2, atol=1e-5)
        np.testing.assert_array_equal(result["classes"][index], mean.argmax(axis=-1))
        np.testing.assert_array_equal(result["top_classes"][index], np.argsort(-mean)[..., :2])
        np.testing.assert_array_equal(result["top_probabilities"][index], -np.sort(-mean)[..., :2])


@pytest.mark.parametrize("case", ["labels", "masks", "tiles"], indirect=True)
def test_no_images_give_no_answers(case):
    assert [len(values) for values in case.predictor.predict([], top_k=2).values()] == [0] * 4


def test_threads_share_a_predictor_that_compiles_few_shapes_and_none_of_one_image(labels):
    predictor, lengths = Predictor(labels.run), set()
    forward = predictor._network._forward
    predictor._network._forward = lambda images: lengths.add(len(images)) or forward(images)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(predictor.predict, [IMAGES[:n] for n in range(1, 8)]))
    expected = np.stack([labels.probabilities(image) for image in IMAGES])
    for count, result in enumerate(results, start=1):
        np.testing.assert_allclose(result["probabilities"], expected[:count], atol=1e-4)
    assert lengths == {2, 8}


def test_options_that_cannot_be_met_are_refused(masks, tmp_path):
    with pytest.raises(UserError, match=r"data\.flip=False"):
        trained(tmp_path / "run", "segmentation", flip=False).predictor.predict(IMAGES, tta=True)
    with pytest.raises(UserError, match="top_k must be"):
        masks.predictor.predict(IMAGES, top_k=0)
    with pytest.raises(UserError, match="one class a pixel"):
        masks.predictor.predict_files(save(tmp_path / "a.png", IMAGES[0]), tmp_path / "o", top_k=2)
    with pytest.raises(UserError, match="batch_size must be"):
        Predictor(masks.run, batch_size=0)
