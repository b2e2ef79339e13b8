import sys
from pathlib import Path

import pytest
from bee_backend_cuda import CUDA

from bee_core.testing.driver import installed

sys.path.append(str(Path(__file__).parent / "emulator"))


@pytest.fixture(scope="session")
def card():
    probe = CUDA.probe(installed().settings())
    if not probe.available:
        pytest.skip(f"needs an NVIDIA card: {probe.description}")


@pytest.fixture(scope="session")
def emulated():
    """The backend, with its real kernels built for the CPU."""
    import emulated_gpu

    if reason := emulated_gpu.missing():
        pytest.skip(reason)
    return emulated_gpu.EMULATED


@pytest.fixture(scope="session")
def nvrtc():
    try:
        from cupy_backends.cuda.libs import nvrtc

        nvrtc.getVersion()
    except (ImportError, RuntimeError):
        pytest.skip("needs CuPy and NVRTC: pip install './plugins/backend_cuda[test]'")
    return nvrtc


@pytest.fixture(params=["emulated", pytest.param("card", marks=pytest.mark.cuda)])
def cuda(request):
    """The backend on the CPU, and then on a card."""
    return request.getfixturevalue(request.param) or CUDA
