import pytest

from attncheck.kernels import interpreter

interpreter.select()  # before any test module imports Triton


@pytest.fixture
def device():
    return "cpu" if interpreter.active() else "cuda"


@pytest.fixture
def gpu_tiles(monkeypatch):
    """Make the interpreter use the GPU's tile sizes, so that small problems span several tiles."""
    from attncheck.kernels import variants

    monkeypatch.setattr(variants, "enlarge_tiles", lambda: False)
