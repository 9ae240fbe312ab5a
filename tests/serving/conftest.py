"""Runs that tests only read, so that each model is built and traced once."""

import pytest

from tests.serving.runs import trained


@pytest.fixture(scope="session")
def labels(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("labels"), "classification")


@pytest.fixture(scope="session")
def masks(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("masks"), "segmentation")


@pytest.fixture(scope="session")
def tiles(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("tiles"), "segmentation", tile_size=32)
