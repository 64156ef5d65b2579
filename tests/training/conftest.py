import pytest
from support.checkpoints import random_model
from support.running import serving


@pytest.fixture(scope="session")
def newer():
    return random_model(seed=7)


@pytest.fixture(scope="session")
def newer_folder(save, newer):
    return save(newer)


@pytest.fixture
def server(folder):
    """A server of the test's own, which it may change."""
    with serving(folder, num_speculative_tokens=0) as client:
        yield client
