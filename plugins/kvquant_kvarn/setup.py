"""Build the CPU kernels. Each instruction set's file switches that set on for itself."""

import os
import platform
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

FLAGS = ["-O3", "-g0", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fno-wrapv"]
# python.org's Python would build for Intel Macs too. Only macOS reads this.
os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")
NATIVE = Path("bee_kvquant_kvarn/native")

kernels = Extension(
    "bee_kvquant_kvarn._cpu",
    sources=["bee_kvquant_kvarn/_cpu.pyx", *sorted(map(str, NATIVE.glob("*.c")))],
    depends=sorted(map(str, NATIVE.glob("*.h"))),
    include_dirs=[str(NATIVE)],
    extra_compile_args=FLAGS,
)
setup(ext_modules=cythonize([kernels], build_dir="build", language_level=3))
