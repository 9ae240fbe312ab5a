"""The Python API, on a user's own network with dropout, a regulariser and a shared layer."""

import json
import random
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

import nlnet
from nlnet.cli import main
from nlnet.errors import UserError
from nlnet.runs import Run
from tests.training import small, tiny


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    small.write_photos(folder / "train", 12)
    small.write_photos(folder / "val", 5, seed=1)
    return folder


@pytest.fixture(scope="module")
def workdir(tmp_path_factory, photos):
    workdir = tmp_path_factory.mktemp("run")
    with ThreadPoolExecutor(1) as pool:  # off the main thread, which alone may handle signals
        job = pool.submit(nlnet.train, "classify", workdir, small.settings(photos), small.network())
    assert job.result() == Run.open(workdir).metrics.read()[-1]
    return workdir


def test_evaluate_predict_and_the_command_give_one_score(workdir, photos, tmp_path, capsys):
    scores = nlnet.evaluate(workdir, out=tmp_path / "scores")
    assert scores["loss"] == pytest.approx(tiny.history(workdir)[-1]["val_loss"], rel=1e-4)
    assert scores["top1"] == 1
    assert json.loads((tmp_path / "scores/scores.json").read_text()) == scores

    assert main(["eval", f"--workdir={workdir}"]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) == scores

    predictor, files = nlnet.load(workdir), sorted(photos.glob("val/*/*"))
    probabilities = np.asarray(predictor.predict(files)["probabilities"])
    labels = [predictor.class_names.index(file.parent.name) for file in files]
    loss = -np.log(probabilities[range(10), labels]).mean()
    assert loss == pytest.approx(scores["loss"], rel=1e-4)


def test_a_file_trains_like_its_model_and_resumes_exactly_without_it(workdir, photos, tmp_path):
    def process_state():
        policy = keras.config.dtype_policy().name
        return policy, random.getstate(), [signal.getsignal(n) for n in signal.valid_signals()]

    small.network().save(tmp_path / "mine.keras")
    file = {"model.file": tmp_path / "mine.keras"}
    nlnet.train("classify", tmp_path / "run", small.settings(photos, steps=3) | file)
    (tmp_path / "mine.keras").unlink()
    before = process_state()
    nlnet.train("classify", tmp_path / "run", small.settings(photos) | file)
    assert process_state() == before
    tiny.assert_same_state(tmp_path / "run", workdir)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"outputs": 5}, r"5,?\).*2,?\)|2,?\).*5,?\)"), ({"activation": "softmax"}, "softmax")],
)
def test_a_model_that_does_not_fit_is_refused(photos, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        nlnet.train("classify", tmp_path / "run", small.settings(photos), small.network(**options))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("options", [{"dropout": 0.5}, None], ids=["edited", "built in"])
def test_a_run_does_not_resume_with_another_network(workdir, photos, options):
    model = options and small.network(**options)
    with pytest.raises(UserError, match="belongs to another"):
        nlnet.train("classify", workdir, small.settings(photos, steps=20), model)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"split": "train"}, "val or test"),
        ({"split": "test"}, "no test examples"),
        ({"checkpoint": 7}, "no checkpoint 7"),
        ({"batch_size": 0}, "1 or more"),
        ({"overrides": {"seed": 1}}, "not seed"),
        ({"out": ""}, "must be a path"),
    ],
)
def test_mistakes_are_user_errors(workdir, arguments, message):
    with pytest.raises(UserError, match=message):
        nlnet.evaluate(workdir, **arguments)


ON_JAX = """
import json, sys
import keras
import nlnet
from tests.training import small

photos, workdir = sys.argv[1:]
nlnet.train("classify", workdir + "/whole", small.settings(photos), small.network())
for steps in (3, 10):
    settings = small.settings(photos, steps=steps)
    nlnet.train("classify", workdir + "/parts", settings, small.network())
nlnet.export(workdir + "/whole", workdir + "/exported")
print(json.dumps([keras.backend.backend(), nlnet.evaluate(workdir + "/whole")]))
"""


def test_all_of_it_works_after_the_user_imported_keras_on_jax(photos, tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    command = [sys.executable, "-c", ON_JAX, photos, tmp_path]
    output = subprocess.run(command, cwd=tiny.ROOT, stdout=subprocess.PIPE, check=True).stdout
    engine, scores = json.loads(output.splitlines()[-1])
    assert (engine, scores["top1"]) == ("jax", 1)
    tiny.assert_same_state(tmp_path / "parts", tmp_path / "whole")
    assert (tmp_path / "exported/saved_model.pb").exists()
    assert nlnet.evaluate(tmp_path / "whole")["loss"] == pytest.approx(scores["loss"], rel=1e-4)


def test_importing_nlnet_imports_no_framework():
    program = (
        "import nlnet, sys; nlnet.train; print({'keras', 'tensorflow', 'jax'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tiny.ROOT) == b"set()\n"


def test_deleted_checkpoints_do_not_cost_the_metrics(workdir, photos, tmp_path):
    copy = shutil.copytree(workdir, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    with pytest.raises(UserError, match="no sound checkpoint"):
        nlnet.train("classify", copy, small.settings(photos), small.network())
    assert tiny.history(copy) == tiny.history(workdir)


def test_asking_for_the_layers_on_ones_own_model_is_not_ignored(photos, tmp_path):
    with pytest.raises(UserError, match="add_context"):
        nlnet.train("classify", tmp_path, {"model.nlconv": "True"}, small.network())
