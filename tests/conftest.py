import gc
import os
import tempfile

from rollcast_runtime.machine import QUIET_THREADS

os.environ.update(QUIET_THREADS | dict(os.environ))  # before NumPy and torch start their thread pools
os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
if not os.environ.get("TEST_ON_GPU"):  # or `auto` would pick one. `make gpu-check` sets this for tests/cuda
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

os.environ["XDG_STATE_HOME"] = (_state := tempfile.TemporaryDirectory()).name  # for the code that is trusted

import hypothesis
import pytest

from benchmarks.hosts import Hosts, why_no_hosts
from rollcast_runtime.logs import configure_logging
from tests.support.cluster import Cluster
from tests.support.inprocess import LocalRun

hypothesis.settings.register_profile(
    "steady",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("steady")
configure_logging("test", "text")


def pytest_addoption(parser):
    parser.addoption(
        "--first-cases", action="store_true", help="of each test, run only its first selected case"
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--first-cases"):
        items[:] = {item.nodeid.partition("[")[0]: item for item in reversed(items)}.values()
        items.reverse()


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # or each later collection, of which a CUDA capture makes one, walks through all the imports


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        yield cluster


@pytest.fixture
def local(tmp_path_factory):
    """Makes in-process runs, each in a new folder."""
    return lambda *arguments, **tables: LocalRun(tmp_path_factory.mktemp("local"), *arguments, **tables)


@pytest.fixture
def hosts(tmp_path):
    if reason := why_no_hosts():
        pytest.skip(reason)
    with Hosts(tmp_path) as hosts:
        yield hosts
        for log in tmp_path.glob("*.log"):
            print(f"--- {log.name}\n{log.read_text()[-3000:]}")
