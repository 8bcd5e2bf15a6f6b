import numpy as np
import pytest
from PIL import Image

from actlab.data.images import download


@pytest.fixture(autouse=True)
def _no_real_downloads(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("ACTLAB_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(download, "sources", lambda name: pytest.fail(f"tried to download {name}"))


@pytest.fixture
def noise():
    """Makes distinct random RGB images."""
    rng = np.random.default_rng(0)
    return lambda count, size=32: rng.integers(0, 256, (count, size, size, 3), dtype=np.uint8)


@pytest.fixture
def fill(tmp_path, noise):
    """Writes `count` new PNG files into each of the named folders, and returns their root."""

    def write(*folders, count=3):
        for folder in folders:
            (tmp_path / "set" / folder).mkdir(parents=True, exist_ok=True)
            for number, image in enumerate(noise(count)):
                Image.fromarray(image).save(tmp_path / "set" / folder / f"{number}.png")
        return tmp_path / "set"

    return write


@pytest.fixture
def contents():
    """A part as a sorted list of (pixel bytes, label), to compare regardless of order."""
    return lambda pixels, labels: sorted(zip((p.tobytes() for p in pixels), map(int, labels), strict=True))
