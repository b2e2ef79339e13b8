"""Every C and Cython extension, rebuilt with ASan and UBSan, under the tests that reach it."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
FLAGS = "-O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
SUITES = {
    "odd shapes": "tests/cpu/test_odd_shapes.py tests/cpu/test_runner.py",
    "weights": "tests/cpu/test_weights.py",
    "conformance": "tests/testing/test_cpu_conformance.py -k 'not weights and not 128 and not 256'",
    "block codecs": "tests/codecs/test_block_kernels.py",
    "turbo codecs": "plugins/kvquant_turbo/tests/test_turbo_kernels.py",
    "sampler": "tests/engine/test_sampler.py",
    "drafts over turbo pages": "tests/speculation/test_same_text.py -k 'ddtree and turbo3'",
    "headers": "tests/loading/test_gguf_file.py -k 'wrote or truncation or mutated'",
    "merges": "tests/text/test_tokenizer.py",
    "copyspec": "plugins/spec_copyspec/tests/test_copyspec.py",
}
# The lost half stays allocated. A real overrun can damage the sanitizer before it reports.
OVERRUN = """
import heap_blocks
from bee_core.testing.driver import drive, installed
from bee_core.testing.tiny_models import tiny_model

def short(nbytes):
    block = heap_blocks.allocate(nbytes)
    heap_blocks.poison(block[nbytes // 2 :])
    return block

heap_blocks.install(short)
with drive(installed().backends["cpu"], tiny_model().graph) as driver:
    driver.prefill(range(9))
"""


def runtime(name):
    """A sanitizer's shared library, which Python, being built without it, must preload."""
    found = subprocess.run(["cc", f"-print-file-name={name}"], capture_output=True, text=True)
    if not Path(path := found.stdout.strip()).is_absolute():
        pytest.skip(f"the compiler lacks {name}")
    return path


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """python(*arguments) runs in a sanitized copy of the checkout."""
    preload, copy = runtime("libasan.so"), tmp_path_factory.mktemp("sanitized") / "bee"
    left_out = shutil.ignore_patterns(".*", "build", "dist", "*.so", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, copy, ignore=left_out)
    # A wrapper, because setup.py's own -O3 comes after anything in CFLAGS.
    compiler = copy.with_name("cc")
    compiler.write_text(f'#!/bin/sh\nexec cc "$@" {FLAGS}\n')
    compiler.chmod(0o755)
    projects = [script.parent for script in (copy / "setup.py", *copy.glob("plugins/*/setup.py"))]
    for project in projects:
        command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
        subprocess.run(command, cwd=project, env=os.environ | {"CC": str(compiler)}, check=True)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, [*projects, HERE])),
        "PYTHONMALLOC": "malloc",  # Bytes objects get red zones too.
        "LD_PRELOAD": preload,
        "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little at exit.
    }

    def run(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=copy, env=environment, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("suite", SUITES)
def test_no_fault_is_reported(python, suite):
    options = ["-x", "-q", "--capture=sys", "-p", "heap_blocks", "-m", "not slow"]
    done = python("-m", "pytest", *options, *shlex.split(SUITES[suite]))
    assert done.returncode == 0, done.stderr[:6000] + done.stdout[-3000:]


def test_a_kernel_that_overruns_its_block_is_reported(python):
    done = python("-c", OVERRUN)
    assert done.returncode
    assert "AddressSanitizer: use-after-poison" in done.stderr
    assert "native/" in done.stderr
