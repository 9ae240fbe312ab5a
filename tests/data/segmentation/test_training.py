import keras
import numpy as np
import pytest

import nlnet.config
from nlnet import data, models
from nlnet.config.fields import UNETS
from nlnet.tasks import create_task
from nlnet.training.engines.base import create_engine
from nlnet.training.step import TrainingStep
from tests.data.segmentation import downloads

TINY = {"model.width": 2, "model.depth": 2, "data.image_size": 8}


@pytest.fixture(scope="module", params=["voc", "carla", "inria", "landcoverai", "covid_ct"])
def download(request, tmp_path_factory):
    name = request.param
    root = getattr(downloads, f"write_{name}")(tmp_path_factory.mktemp(name))
    values = TINY | {"data.path": str(root)} | ({"data.tile_size": 10} if name == "inria" else {})
    config = nlnet.config.load(name, values)
    return config, data.open_source(config)


@pytest.mark.parametrize("variant", UNETS)
def test_every_model_takes_steps_through_every_reader(download, variant):
    config, source = download
    config = nlnet.config.override(config, {"model.name": variant})
    keras.utils.set_random_seed(0)
    engine, classes = create_engine(config.runtime), len(source.class_names)
    model = models.build_model(config.model, classes, source.channels)
    step = TrainingStep(model, create_task(config, classes), engine)
    before = step.initial_state()
    engine.place(before)

    outcome = engine.trainer(step, source, 0)(np.ones(3, np.float32))

    after = engine.fetch()
    assert 0 < outcome.loss_sum < 3 * (np.log(classes) + 2)
    assert all(np.isfinite(array).all() for array in after.values())
    first_kernel = f"model/{model.trainable_variables[0].path}"
    assert (after[first_kernel] != before[first_kernel]).any()
