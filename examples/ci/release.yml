# A GitHub Actions workflow for your training repository. Copy it to .github/workflows/, and
# gate.sh and spec.yaml to ci/. Start it by hand, or call it from the workflow that trains.
#
# Variables: PADDOCK_URL, and PADDOCK_WHEEL, which is where pip finds your build of Paddock.
# Secret: PADDOCK_KEY, the key that set the alias `production`.
name: Release gate

on:
  workflow_dispatch:
    inputs:
      model:
        description: The Hugging Face repo that the training run pushed
        required: true
        type: string
  workflow_call:
    inputs:
      model:
        required: true
        type: string
    secrets:
      PADDOCK_KEY:
        required: true

permissions:
  contents: read

# One release at a time, so that each candidate meets the latest production.
concurrency: release

jobs:
  gate:
    runs-on: ubuntu-24.04  # It must reach the platform, and have disk for the weights.
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"

      - name: Install Paddock
        run: pip install "$PADDOCK_WHEEL"
        env:
          PADDOCK_WHEEL: ${{ vars.PADDOCK_WHEEL }}

      - name: Compare with production, and ship unless it is worse
        run: ci/gate.sh "$MODEL" release
        env:
          MODEL: ${{ inputs.model }}
          PADDOCK_URL: ${{ vars.PADDOCK_URL }}
          PADDOCK_KEY: ${{ secrets.PADDOCK_KEY }}

      - name: Keep the report
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: report
          path: |
            release/report.html
            release/comparison.json

      - name: Keep the package
        uses: actions/upload-artifact@v4
        with:
          name: package
          path: release/package
          compression-level: 0
