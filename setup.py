"""Build the native extensions: `X/_name.pyx` is linked with the C files under `X/native/name/`.

Files for one instruction set switch it on themselves, so all of them take the same flags and
a single build runs on every CPU of its architecture.
"""

import os
import platform
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

# Contraction stays off: a row's arithmetic must not depend on which tile the compiler fused.
FLAGS = ["-O3", "-g0", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fno-wrapv"]
# python.org's Python would build for Intel Macs too. Only macOS reads this.
os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")
DIRECTIVES = {"language_level": 3, "boundscheck": False, "wraparound": False, "cdivision": True}


def extension(module: Path) -> Extension:
    native = module.parent / "native"
    return Extension(
        ".".join(module.with_suffix("").parts),
        sources=[str(module), *sorted(map(str, (native / module.stem[1:]).rglob("*.c")))],
        depends=sorted(map(str, native.rglob("*.h"))),
        include_dirs=[str(native)],
        extra_compile_args=FLAGS,
    )


def build(modules: list[Path]) -> None:
    extensions = [extension(module) for module in modules]
    setup(
        ext_modules=cythonize(extensions, build_dir="build", compiler_directives=DIRECTIVES),
        options={"build_ext": {"parallel": os.cpu_count()}},
    )


if __name__ == "__main__":
    build(sorted(Path("bee_core").rglob("_*.pyx")))
