import shutil

import pytest

import histoslam as hs
from support.synthesis_studies import train_generator_study


@pytest.fixture(scope="session")
def generator_study(tmp_path_factory, training_config, synthesis_config):
    """The directory of a study with saved generators. It is built once per worker: modify only copies."""
    return train_generator_study(tmp_path_factory.mktemp("generators"), training_config, synthesis_config)


@pytest.fixture
def plan(generator_study, tmp_path):
    """The synthesis plan of a copy of `generator_study`."""
    return hs.open_study(shutil.copytree(generator_study, tmp_path / "study")).synthesis("msi")
