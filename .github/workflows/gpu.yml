name: GPU

on:
  workflow_dispatch:
  push:
    branches: [main]

permissions:
  contents: read

env:
  # A runner that has lost its GPU must fail these tests, not skip them.
  MARKERTRACE_REQUIRE_GPU: "1"
  VLLM_NO_USAGE_STATS: "1"

jobs:
  cuda:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make install
      - run: mkdir results
      - name: Both gates, on every GPU
        run: .venv/bin/markertrace selftest --require-cupy --output results/selftest.json --junit results/selftest.xml
      - name: The kernels, the transport, planted faults and the faulty release
        if: ${{ !cancelled() }}
        run: .venv/bin/pytest tests/tracer tests/selftests -k "not actionlint and not compile" --junitxml results/tests.xml
      - name: The traced step against the untraced one, and a soak
        if: ${{ !cancelled() }}
        shell: bash
        run: .venv/bin/python -m benchmarks.gpu | tee results/benchmarks.txt
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: gpu-results
          path: results
