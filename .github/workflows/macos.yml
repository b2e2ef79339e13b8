name: macOS

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  apple-silicon:
    strategy:
      fail-fast: false
      matrix:
        python: ["3.12", "3.14", "3.15"]
    runs-on: macos-15
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          allow-prereleases: true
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
      - name: Run one kernel through the binding, under Metal's validation
        env:
          MTL_DEBUG_LAYER: "1"
          MTL_SHADER_VALIDATION: "1"
        run: .venv/bin/python -m bee_backend_metal.preflight
      # A hosted runner's virtual GPU may lack SIMD-group matrices. A real Mac runs this step.
      - name: Check the Metal kernels, if this GPU can run them
        shell: bash
        run: |
          if .venv/bin/bee plugins --json | jq -e .backends.metal.available; then
            .venv/bin/bee doctor --backend metal --report | tee -a "$GITHUB_STEP_SUMMARY"
            .venv/bin/bee doctor --backend metal --metal-matvec matrix --only weights/,shapes/
          else
            echo "::warning::Metal is not available on this runner, so its kernels did not run."
          fi
