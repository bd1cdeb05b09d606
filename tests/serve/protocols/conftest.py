import pytest

import atomic
from support import scripted
from support.server import Server


@pytest.fixture(scope="session")
def scripted_file(tmp_path_factory):
    return scripted.write(tmp_path_factory.mktemp("scripted") / "coder.gguf")


@pytest.fixture(scope="session")
def model(scripted_file):
    return atomic.load(scripted_file, threads=1)


@pytest.fixture(scope="session")
def cued(scripted_file):
    """Its keys are `client-key` and `other`."""
    with Server(scripted_file, "--api-key", "client-key,other", prelude=scripted.PRELUDE) as server:
        server.http.headers["Authorization"] = "Bearer client-key"
        yield server
