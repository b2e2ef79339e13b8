"""Compiling Metal source as C++ for OpenCL, for this CPU or an NVIDIA card. Results are cached."""

import ctypes
import functools
import hashlib
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from bee_core.contracts.errors import DeviceError

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("BEE_EMULATOR_CACHE", HERE.parent.parent / "build" / "emulator"))
EXTENSIONS = "-cl-ext=-all,+cl_khr_fp16,+__opencl_c_generic_address_space"
LANGUAGE = (
    *("-x", "clcpp", "-cl-std=clc++2021", "-cl-no-stdinc", f"-I{HERE / 'include'}"),
    *("-Xclang", EXTENSIONS),
    *("-Werror", "-Wno-unknown-attributes", "-Wno-pass-failed"),
)
SHARED = ("-O1", "-mavx2", "-mfma", "-mf16c", "-fno-strict-aliasing", "-fPIC", "-shared")
TRAPS = ("-fsanitize=alignment,array-bounds", "-fsanitize-trap=all")
NVIDIA = (
    *("--target=nvptx64-nvidia-cuda", "-march=sm_80", "-S", "-O3", "-fno-strict-aliasing"),
    *("-Xclang", "-target-feature", "-Xclang", "+ptx70", "-fno-unroll-loops"),
    *("-Xclang", f"{EXTENSIONS},+__opencl_c_program_scope_global_variables"),
)
_REGISTER = "__nvvm_read_ptx_sreg_"

POSITIONS = {
    "threadgroup_position_in_grid": "uint3{emu_place[0], emu_place[1], emu_place[2]}",
    "thread_index_in_threadgroup": "emu_index",
    "simdgroup_index_in_threadgroup": "emu_index / 32",
    "thread_index_in_simdgroup": "emu_index % 32",
}
ON_CARD = {
    attribute: re.sub(
        r"emu_place\[(\d)\]", lambda m: f"uint({_REGISTER}ctaid_{'xyz'[int(m[1])]}())", value
    ).replace("emu_index", f"uint({_REGISTER}tid_x())")
    for attribute, value in POSITIONS.items()
}


class Parameter(NamedTuple):
    type: str
    name: str
    attribute: str

    @property
    def index(self):
        """Of its buffer; None for a position."""
        match = re.fullmatch(r"buffer\((\d+)\)", self.attribute)
        return match and int(match[1])


@functools.cache
def missing():
    """Why the emulator cannot run here, or an empty string."""
    if platform.system() != "Linux" or platform.machine() != "x86_64":
        return "the Metal emulator needs Linux on x86-64"
    if not {"avx2", "fma", "f16c"} <= set(Path("/proc/cpuinfo").read_text().split()):
        return "the Metal emulator needs a CPU with AVX2"
    if not _has_clang():
        return "the Metal emulator needs clang 14 or later"
    return ""


def missing_for_nvidia():
    """Why there is no code for a card, or an empty string."""
    if (_has_clang() and shutil.which("ptxas")) or any(CACHE.glob("*.cubin")):
        return ""
    return "needs clang 14 or later and ptxas, or a BEE_EMULATOR_CACHE filled with their help"


def without_comments(text):
    return re.sub(r"//.*", "", text)


def signatures(text):
    """Each kernel's parameters."""
    kernels = re.findall(r"kernel void (\w+)\((.*?)\) \{", without_comments(text), re.S)
    pattern = re.compile(r"\s*(.+?)\s*(\w+) \[\[(.+)\]\]", re.S)
    return {
        name: [Parameter(*pattern.fullmatch(each).groups()) for each in parameters.split(",")]
        for name, parameters in kernels
    }


def fields(text, struct):
    """The (type, name) of each scalar in a struct, with those of inner structs."""
    body = re.search(rf"struct {struct} \{{(.*?)\}};", without_comments(text), re.S)[1]
    members = re.findall(r"(\w+) (\w+);", body)
    return [f for m in members for f in (fields(text, m[0]) if m[0][0].isupper() else [m])]


def struct_bytes(text, name):
    """Of a struct of 32-bit numbers and arrays of them. 0 if there is no such struct."""
    body = re.search(rf"struct {name} \{{(.*?)\}};", without_comments(text), re.S)
    lengths = re.findall(r"\w+ \w+(?:\[(\w+)\])?;", body[1] if body else "")
    return 4 * sum(int(re.search(rf"#define {n} (\d+)", text)[1]) if n else 1 for n in lengths)


def syntax_tree(text):
    return _clang(*LANGUAGE, "-fsyntax-only", "-Xclang", "-ast-dump", "-", given=text)


@functools.cache
def threads():
    library = ctypes.CDLL(str(_threads_path()))
    library.emu_dispatch.restype = ctypes.c_char_p
    library.emu_dispatch.argtypes = [*[ctypes.c_void_p] * 3, ctypes.c_bool]
    return library


@functools.cache
def compile_library(text):
    """A library with the function `emu_<kernel>` for each kernel."""
    # Threadgroup arrays are announced, to be poisoned and counted.
    announced = re.sub(r"(threadgroup \w+ (\w+)\[[^;]*;)", r"\1 emu_declare(\2, sizeof(\2));", text)
    entries = "".join(_entry(*kernel) for kernel in signatures(text).items())
    flags = (*LANGUAGE, *SHARED, *TRAPS, "-Wl,-Bsymbolic")
    return ctypes.CDLL(
        str(_build(_for_clang(announced) + entries, flags, str(_threads_path()), "-lm"))
    )


def ptx(text):
    """A file for an NVIDIA card, named by the source alone: a copied cache needs no clang."""
    path = CACHE / f"{hashlib.sha256((text + _headers()).encode()).hexdigest()[:32]}.ptx"
    if not path.exists():
        # A card has no position arguments, so they become the kernel's first statements.
        for name, parameters in signatures(text).items():
            buffers = ", ".join(f"{p.type} {p.name}" for p in parameters if p.index is not None)
            positions = (p for p in parameters if p.index is None)
            first = "".join(f"{p.type} {p.name} = {ON_CARD[p.attribute]};" for p in positions)
            head = f"kernel void {name}({buffers}) {{{first}"
            text = re.sub(rf"kernel void {name}\(.*?\) \{{", head, text, count=1, flags=re.S)
        _write(path, "clang", *LANGUAGE, *NVIDIA, "-", given=_for_clang(text))
    return path


def cubin(text, capability):
    """The same, assembled for a card of that compute capability, such as 90."""
    source = ptx(text)
    path = source.with_suffix(f".sm_{capability}.cubin")
    if not path.exists():
        _write(path, "ptxas", f"--gpu-name=sm_{capability}", str(source))
    return path


def _has_clang():
    return shutil.which("clang") and int(_clang("-dumpversion").split(".")[0]) >= 14


def _for_clang(text):
    return text.replace("#pragma METAL fp", "#pragma clang fp")


def _entry(name, parameters):
    def argument(parameter):
        if parameter.index is None:
            return POSITIONS[parameter.attribute]
        pointer = f"({parameter.type[:-1]}*)emu_buffers[{parameter.index}]"
        return f"*{pointer}" if parameter.type.endswith("&") else pointer

    return (
        f'\nextern "C" void emu_{name}(thread ulong* emu_buffers, thread uint* emu_place, '
        f"uint emu_index) {{ {name}({', '.join(map(argument, parameters))}); }}"
    )


@functools.cache
def _threads_path():
    return _build((HERE / "threads.c").read_text(), ("-x", "c", *SHARED, "-O2", "-Wl,-Bsymbolic"))


@functools.cache
def _toolchain():
    return _clang("--version") + _headers()


@functools.cache
def _headers():
    return "".join(path.read_text() for path in sorted((HERE / "include").iterdir()))


def _build(source, flags, *libraries):
    key = hashlib.sha256(repr((source, flags, libraries, _toolchain())).encode()).hexdigest()
    path = CACHE / f"{key[:32]}.so"
    if not path.exists():
        _write(path, "clang", *flags, "-", "-x", "none", *libraries, given=source)
    return path


def _write(path, tool, *words, given=""):
    CACHE.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}")
    _run(tool, *words, "-o", str(partial), given=given)
    partial.replace(path)


def _clang(*words, given=""):
    return _run("clang", *words, given=given)


def _run(tool, *words, given):
    if not shutil.which(tool):
        raise DeviceError(f"{tool} is not installed, and {CACHE} lacks this source's code.")
    done = subprocess.run([tool, *words], input=given, capture_output=True, text=True)
    if done.returncode:
        raise DeviceError(f"{tool} refused the source:\n{done.stderr[:3000]}")
    return done.stdout
