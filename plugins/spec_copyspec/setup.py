from Cython.Build import cythonize
from setuptools import Extension, setup

index = Extension(
    "bee_spec_copyspec._index", ["bee_spec_copyspec/_index.pyx"], extra_compile_args=["-O2", "-g0"]
)
setup(ext_modules=cythonize([index], build_dir="build"))
