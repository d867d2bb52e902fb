# The library steers parts of JAX that can change in any release, so it is tested without waiting for
# a push. A new environment always gets the newest JAX.
name: Newest JAX

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: make test test-new-rules
      - run: make device-check ARGS=--short
