name: macOS

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  apple-silicon:
    runs-on: macos-15
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Build core and every plugin with Apple's clang
        run: make install PYTHON=python
      - name: List what runs here
        run: .venv/bin/bee plugins
      - name: Check the NEON kernels
        run: .venv/bin/bee doctor --backend cpu
      - name: Compile every Metal kernel with Apple's compiler
        run: |
          .venv/bin/python -m pip install --quiet pytest pytest-timeout hypothesis
          .venv/bin/pytest plugins/backend_metal/tests/test_metal_source.py
      # A hosted runner's virtual GPU may lack SIMD-group matrices. A real Mac runs this step.
      - name: Check the Metal kernels, if this GPU can run them
        run: |
          if .venv/bin/bee plugins --json | jq -e .backends.metal.available; then
            .venv/bin/bee doctor --backend metal
          else
            echo "::warning::Metal is not available on this runner, so its kernels did not run."
          fi
