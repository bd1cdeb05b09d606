import pytest

from support.server import Server


@pytest.fixture(scope="session")
def server(tiny_file):
    """A random transformer, with ChatML and a context of 2,048."""
    with Server(tiny_file(), "-np", 16) as running:
        yield running
