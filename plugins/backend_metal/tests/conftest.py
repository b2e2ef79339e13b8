import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent))  # For the emulator, which is not installed.

import metal_emulator


@pytest.fixture
def emulator():
    if reason := metal_emulator.missing():
        pytest.skip(reason)
    return metal_emulator


@pytest.fixture
def nvidia_card():
    if reason := metal_emulator.nvidia_gpu.missing():
        pytest.skip(reason)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BEE_CACHE", str(tmp_path / "cache"))
