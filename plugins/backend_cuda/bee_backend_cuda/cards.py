"""Which card to use, or why there is none. It asks the driver alone, so it is quick."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
import re

import attrs

from bee_core import ConfigError
from bee_core.contracts.backend import Probe
from bee_core.contracts.options import Settings
from bee_core.logs import get_logger

log = get_logger("cuda")

OLDEST_ARCHITECTURE = 80
OLDEST_DRIVER = 12
CONTEXT_BYTES = 512 * 2**20  # What the driver takes of a card before any model.
GPU_SETTINGS = {"gpu_layers", "device"}

_NO_DEVICE = 100
_ATTRIBUTES = (75, 76, 16, 97, 38)  # Major, minor, and the last three fields of a Card.


class UnavailableError(ConfigError):
    """This machine cannot run the backend, whatever the options."""


class NoCardError(UnavailableError):
    """It has no card, or its user has hidden them all."""


@attrs.frozen
class Card:
    index: int
    name: str
    architecture: int  # 86 for sm_86.
    multiprocessors: int
    shared_bytes: int  # The most that one block may have.
    l2_bytes: int = 0

    def __str__(self) -> str:
        return f"{self.name} (CUDA{self.index}, sm_{self.architecture})"


# Memory is planned for this card, which needs at least as much as any real one.
LARGEST = Card(0, "the largest card", 90, multiprocessors=192, shared_bytes=227 * 1024)


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def describe_status(status: int) -> str:
    text = ctypes.c_char_p()
    driver().cuGetErrorString(status, ctypes.byref(text))
    return text.value.decode() if text.value else f"error {status}"


def probe(settings: Settings) -> Probe:
    try:
        card = choose(settings.get("device"))
        return Probe(str(card), True, _free_bytes(card))
    except UnavailableError as error:
        # Whoever has a card expects it to be used. Core tells those who name a GPU setting.
        told = settings.get("backend", "auto") != "auto" or settings.stated & GPU_SETTINGS
        if not told and not isinstance(error, NoCardError):
            log.warning(f"The NVIDIA card is not used. {error}")
        return Probe(str(error), False)


def mention_unused(chosen: Card) -> None:
    for card in _cards():
        if card.architecture < OLDEST_ARCHITECTURE:
            log.info(f"{card} is not used: the kernels need sm_{OLDEST_ARCHITECTURE} or later.")
        elif card != chosen:
            log.info(f"{card} is not used: Bee runs on one card, which --device picks.")


def choose(device: str | None) -> Card:
    """The card that --device names or, without it, the first that is new enough."""
    cards = _cards()
    listing = ", ".join(map(str, cards))
    if device is not None:
        if "," in device:
            raise ConfigError(f"Bee cannot split a model across cards. Choose one of {listing}.")
        named = re.fullmatch(r"(?:cuda:?)?([0-9]{1,4})", device.strip().lower())
        if not named or int(named[1]) >= len(cards):
            raise ConfigError(f"--device {device} names no card. This machine has {listing}.")
        cards = [cards[int(named[1])]]
    usable = [card for card in cards if card.architecture >= OLDEST_ARCHITECTURE]
    if not usable:
        raise UnavailableError(
            f"{cards[0]} is too old: the kernels need sm_{OLDEST_ARCHITECTURE}, as in the RTX 30 "
            "series, or later. Use --backend cpu."
        )
    _check_libraries(usable[0])
    return usable[0]


def _cards() -> list[Card]:
    try:
        status = driver().cuInit(0)
    except OSError:
        raise NoCardError("No NVIDIA driver is installed.") from None
    if status == _NO_DEVICE:
        raise NoCardError("The NVIDIA driver sees no card. Check CUDA_VISIBLE_DEVICES.")
    _check(status)
    cards = []
    for index in range(_ask("cuDeviceGetCount")):
        device, name = _ask("cuDeviceGet", index), ctypes.create_string_buffer(128)
        _check(driver().cuDeviceGetName(name, len(name), device))
        major, minor, *sizes = (_ask("cuDeviceGetAttribute", key, device) for key in _ATTRIBUTES)
        cards.append(Card(index, name.value.decode(), 10 * major + minor, *sizes))
    return cards


def _check_libraries(card: Card) -> None:
    supported = _ask("cuDriverGetVersion") // 1000
    if supported < OLDEST_DRIVER:
        raise UnavailableError(
            f"The NVIDIA driver supports CUDA {supported}, not {OLDEST_DRIVER}. Update it."
        )
    install = install_command(min(supported, 13))
    built_for = cupy_cuda_version()
    if built_for is None:
        raise UnavailableError(f"{card} needs CuPy, which is not installed. Run {install}.")
    if built_for > supported:
        raise UnavailableError(
            f"CuPy is built for CUDA {built_for}, but the driver supports only {supported}. "
            f"Update the driver, or uninstall CuPy and run {install}."
        )


def install_command(cuda: int) -> str:
    return f"pip install './plugins/backend_cuda[cuda{cuda}]' in Bee's checkout"


def cupy_cuda_version() -> int | None:
    """The CUDA release of the installed CuPy, without the slow import. 0 for a local build."""
    for name, version in (("cupy-cuda13x", 13), ("cupy-cuda12x", 12), ("cupy", 0)):
        try:
            importlib.metadata.distribution(name)
        except importlib.metadata.PackageNotFoundError:
            continue
        return version
    return None


def _free_bytes(card: Card) -> int:
    # The context is the one that CuPy will use, so it stays: making it takes a while.
    context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    device = _ask("cuDeviceGet", card.index)
    _check(driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), device))
    _check(driver().cuCtxSetCurrent(context))
    _check(driver().cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)))
    return free.value


def _ask(function: str, *arguments: int) -> int:
    answer = ctypes.c_int()
    _check(getattr(driver(), function)(ctypes.byref(answer), *arguments))
    return answer.value


def _check(status: int) -> None:
    if status:
        raise UnavailableError(
            f"The NVIDIA driver reports: {describe_status(status)}. See what nvidia-smi says."
        )
