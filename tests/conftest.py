import gc
import os

import pytest

from icdsl.base.collecting import OBJECTS_BETWEEN_COLLECTIONS

# Each worker has one core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)

#: These try every plan, field or example, or start other programs. They take about as long as all the rest.
EXHAUSTIVE = (
    "*brute_force.py",
    "fuzz/*.py",
    "fields/*.py",
    "manual/test_examples.py",
    "report/test_browser.py",
    "study/test_workers.py",
)


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """Studies save their points in the user's cache, which the tests must neither read nor fill."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


def pytest_itemcollected(item):
    if any(map(item.path.match, EXHAUSTIVE)):
        item.add_marker("exhaustive")


def pytest_collection_finish():
    """The tests themselves last as long as the run, so the collector need not search them."""
    gc.freeze()
