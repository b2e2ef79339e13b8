"""Print the extra that suits this machine's NVIDIA driver, if it has one, for `make install`.

It runs before anything is installed. It asks the driver, as nvidia-smi's banner changes its words.
"""

import ctypes

OLDEST, NEWEST = 12, 13  # A driver also runs the libraries of earlier releases.


def driver_release() -> int:
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    return version.value // 1000


if __name__ == "__main__" and (release := driver_release()) >= OLDEST:
    print(f"[cuda{min(release, NEWEST)}]")
