import gc

import hypothesis
import pytest

import napari_countersynth as cs
from scans import small_head

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    # napari collects garbage for each layer that is removed, and need not search all that has been imported.
    gc.freeze()


@pytest.fixture(scope="session")
def head():
    return small_head()


@pytest.fixture(scope="session")
def subject(head):
    return cs.Subject(head, age=28, sex="M", device="cpu")


@pytest.fixture(scope="session")
def sample_subject():
    return cs.Subject(cs.load_sample(), age=28, sex="M", device="cpu")


@pytest.fixture(scope="session")
def head_file(head, tmp_path_factory):
    path = tmp_path_factory.mktemp("scans") / "head.nii.gz"
    head.save(path)
    return path
