name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    # The image includes Google Chrome, which scripts/install-browser finds. The tests need no root.
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      # torch with its CUDA libraries, the test servers and the Hub models take many gigabytes.
      - name: Free disk space
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup

      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: |
            pyproject.toml
            constraints.txt

      # This installs only the executable. scripts/install-servers creates the environment.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none

      - name: Lint, type-check and run all tests
        run: .ci/run
