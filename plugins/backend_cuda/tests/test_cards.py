"""Choosing a card, against a driver that the test plays."""

import ctypes
import logging
import runpy
from pathlib import Path

import pytest
from bee_backend_cuda import CUDA, cards

from bee_core import ConfigError
from bee_core.contracts.options import Settings

RTX_2080 = ("RTX 2080", 7, 5, 46, 65536)
RTX_3090 = ("RTX 3090", 8, 6, 82, 101376)
RTX_4090 = ("RTX 4090", 8, 9, 128, 101376)


class Driver:
    def __init__(self, *devices, version=13000, status=0):
        self.devices, self.version, self.status = devices, version, status

    def answer(self, reference, value):
        reference._obj.value = value
        return 0

    def cuInit(self, flags):
        return self.status

    def cuGetErrorString(self, status, text):
        return self.answer(text, b"system has unsupported display driver")

    def cuDriverGetVersion(self, version):
        return self.answer(version, self.version)

    def cuDeviceGetCount(self, count):
        return self.answer(count, len(self.devices))

    def cuDeviceGet(self, device, index):
        return self.answer(device, index)

    def cuDeviceGetName(self, name, length, device):
        name.value = self.devices[device][0].encode()
        return 0

    def cuDeviceGetAttribute(self, value, key, device):
        return self.answer(value, self.devices[device][{75: 1, 76: 2, 16: 3, 97: 4, 38: 4}[key]])

    def cuDevicePrimaryCtxRetain(self, context, device):
        self.current = device
        return 0

    def cuCtxSetCurrent(self, context):
        return 0

    def cuMemGetInfo_v2(self, free, total):
        return self.answer(free, 1000 + self.current)


@pytest.fixture
def probe(monkeypatch):
    def probe(driver, device=None, cupy=13):
        def load():
            if driver is None:
                raise OSError("libcuda.so.1: cannot open shared object file")
            return driver

        monkeypatch.setattr(cards, "driver", load)
        monkeypatch.setattr(cards, "cupy_cuda_version", lambda: cupy)
        return CUDA.probe(Settings({"device": device}))

    return probe


@pytest.mark.parametrize(
    ("driver", "cupy", "words"),
    [
        (None, 13, ["No NVIDIA driver"]),
        (Driver(status=100), 13, ["no card", "CUDA_VISIBLE_DEVICES"]),
        (Driver(status=803), 13, ["unsupported display driver", "nvidia-smi"]),
        (Driver(RTX_2080), 13, ["RTX 2080", "sm_75", "sm_80", "--backend cpu"]),
        (Driver(RTX_3090, version=11080), 12, ["CUDA 11", "Update"]),
        (Driver(RTX_3090, version=12040), None, ["CuPy", "[cuda12]"]),
        (Driver(RTX_3090, version=14000), None, ["CuPy", "[cuda13]"]),
        (Driver(RTX_3090, version=12040), 13, ["CUDA 13", "only 12", "[cuda12]"]),
    ],
)
def test_an_unusable_machine_is_told_why(probe, driver, cupy, words):
    found = probe(driver, cupy=cupy)
    assert not found.available
    assert all(word in found.description for word in words), found.description


@pytest.mark.parametrize(
    ("device", "index"), [(None, 1), ("2", 2), ("CUDA2", 2), ("cuda:1", 1), (" CUDA1 ", 1)]
)
def test_device_picks_a_card_and_the_default_skips_old_ones(probe, device, index):
    found = probe(Driver(RTX_2080, RTX_3090, RTX_4090), device)
    assert found.available
    assert f"CUDA{index}" in found.description
    assert found.free_bytes == 1000 + index


@pytest.mark.parametrize(
    ("device", "fault"), [("CUDA0,CUDA1", "across cards"), ("2", "no card"), ("Vulkan0", "no card")]
)
def test_a_wrong_device_is_refused_with_the_choices(probe, device, fault):
    with pytest.raises(ConfigError, match=f"{fault}.*RTX 3090.*CUDA0.*RTX 4090.*CUDA1"):
        probe(Driver(RTX_3090, RTX_4090), device)


@pytest.mark.parametrize(
    ("driver", "cupy", "reason"),
    [
        (Driver(RTX_4090), None, "RTX 4090 (CUDA0, sm_89) needs CuPy"),
        (Driver(RTX_2080), 13, "RTX 2080 (CUDA0, sm_75) is too old"),
        (Driver(status=803), 13, "unsupported display driver"),
    ],
)
def test_a_card_that_goes_unused_is_mentioned(probe, caplog, driver, cupy, reason):
    with caplog.at_level(logging.WARNING, "bee"):
        probe(driver, cupy=cupy)
    assert reason in caplog.text


@pytest.mark.parametrize("driver", [None, Driver(status=100), Driver(RTX_3090)])
def test_a_machine_with_no_card_or_a_working_one_is_not_warned(probe, caplog, driver):
    with caplog.at_level(logging.WARNING, "bee"):
        probe(driver)
    assert not caplog.text


def test_the_other_cards_are_mentioned_with_their_reasons(probe, caplog):
    probe(Driver(RTX_2080, RTX_3090, RTX_4090))
    with caplog.at_level(logging.INFO, "bee"):
        cards.mention_unused(cards.choose(None))
    old, second = caplog.text.splitlines()
    assert "RTX 2080" in old and "sm_80" in old
    assert "RTX 4090" in second and "--device" in second


@pytest.mark.parametrize(
    ("version", "extra"),
    [(None, ""), (11080, ""), (12040, "[cuda12]"), (13030, "[cuda13]"), (14000, "[cuda13]")],
)
def test_make_installs_the_libraries_that_the_driver_runs(monkeypatch, capsys, version, extra):
    def load(name):
        if version is None:
            raise OSError(f"{name}: cannot open shared object file")
        return Driver(version=version)

    monkeypatch.setattr(ctypes, "CDLL", load)
    runpy.run_path(str(Path(__file__).parents[1] / "driver_extra.py"), run_name="__main__")
    assert capsys.readouterr().out.strip() == extra
