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
    # Without a runner the job would wait in the queue for a day. Set this repository variable once there is one.
    if: vars.GPU_RUNNER == 'true'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: make install gpu-kit
      - run: mkdir results
      - name: Both gates, on every GPU
        run: .venv/bin/markertrace selftest --require-cupy --output results/selftest.json --junit results/selftest.xml
      - name: A real server, untraced and traced
        if: ${{ !cancelled() }}
        run: .venv/bin/python -m scripts.check_server --out results/server
      - name: The kit
        if: ${{ !cancelled() }}
        run: .venv/bin/python dist/gpu-kit/run.py --output results/kit.tar.gz
      - name: The kernels, the transport and planted faults
        if: ${{ !cancelled() }}
        run: .venv/bin/pytest tests/tracer tests/selftests tests/v1 -k "not compile" --junitxml results/tests.xml
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: gpu-results
          path: |
            results
            !results/server/model
