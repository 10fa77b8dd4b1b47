name: CI

on:
  push:
    branches: [main]
  pull_request:
  # New releases of the dependencies can break the package without any commit.
  schedule:
    - cron: "0 5 1,15 * *"

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # for the install from a git URL
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: bash .ci/run
