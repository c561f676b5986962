# Every check is in .ci/run, so that a contributor can run what CI runs.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11" # the lowest that we support
      # With micromamba, the Makefile fetches the newest Python, and a built llama.cpp in place of compiling one.
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run
