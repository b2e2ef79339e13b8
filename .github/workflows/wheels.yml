name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  native:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install --constraint constraints.txt cibuildwheel
      - name: Build and test core and each plugin that has native code
        run: |
          for script in setup.py plugins/*/setup.py; do
            cibuildwheel --output-dir wheelhouse "$(dirname "$script")"
          done
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: wheelhouse/*.whl

  portable:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Build every sdist, and the wheels of the pure Python plugins
        run: make dist PYTHON=python
      - uses: actions/upload-artifact@v4
        with:
          name: sdists-and-pure-wheels
          path: |
            dist/*.tar.gz
            dist/*-none-any.whl
