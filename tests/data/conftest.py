import pytest

from tests.support.official_trees import write_coop_tree, write_torchvision_tree


@pytest.fixture(scope="session")
def torchvision_tree(tmp_path_factory):
    return write_torchvision_tree(tmp_path_factory.mktemp("torchvision"))


@pytest.fixture(scope="session")
def coop_tree(tmp_path_factory):
    return write_coop_tree(tmp_path_factory.mktemp("coop"))
