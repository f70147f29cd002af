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

  # The images' install steps, and then the tests in the environment that they leave.
  install-steps:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        dockerfile: [Dockerfile, Dockerfile.cpu]
    steps:
      - name: Free disk space
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup

      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.14"

      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none

      - name: Install the test servers
        run: scripts/install-servers

      - name: Install and test
        run: python scripts/check_image.py deploy/${{ matrix.dockerfile }} --test --all -n 2 -m "not browser"

  # The GPU image is not built here: with its base it may not fit a runner's disk.
  cpu-image:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - name: Build
        run: docker build -f deploy/Dockerfile.cpu -t paddock-cpu . && docker images paddock-cpu

      - name: Run as a restricted pod does
        run: |
          run() { docker run --rm --network none --cap-drop ALL --security-opt no-new-privileges paddock-cpu "$@"; }
          run paddock --help
          run prefect --version
          run python -c 'import flows.deploy, gpu.model.inspection, paddock.api.app, psycopg'
