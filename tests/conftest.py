import pytest
import torch


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    """Each test starts cold, in a folder of its own."""
    folder = tmp_path / "graphs"
    monkeypatch.setenv("ONEDIFF_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no NVIDIA GPU")
