import functools
import http.server
import threading

import pytest

from tests.builders import made_up
from tfds_builders.icu import resources
from tfds_builders.mimic3_phenotyping import simulate
from tfds_builders.physionet2012 import sources


class _QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_request(self, code="-", size="-"):
        self.server.requests.append(self.path)

    def log_error(self, *args):
        pass


@pytest.fixture(scope="session")
def _loopback():
    with http.server.HTTPServer(("127.0.0.1", 0), _QuietHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def server(_loopback, tmp_path_factory, monkeypatch):
    """Sends every download to a loopback server of `server.folder`, at first empty."""
    _loopback.folder, _loopback.requests = tmp_path_factory.mktemp("served"), []
    _loopback.RequestHandlerClass = functools.partial(
        _QuietHandler, directory=_loopback.folder
    )
    for module in (resources, sources):
        url = f"http://127.0.0.1:{_loopback.server_port}/"
        monkeypatch.setattr(module, "BASE_URL", url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return _loopback


@pytest.fixture(scope="session")
def simulated(tmp_path_factory):
    """A small simulated cohort. Tests change copies of it."""
    return simulate(tmp_path_factory.mktemp("simulated"), stays=14, seed=1)


@pytest.fixture
def database(tmp_path):
    return made_up.Database(tmp_path / "tables")


@pytest.fixture
def challenge(tmp_path):
    return made_up.write_challenge(tmp_path / "challenge")
