#!/usr/bin/env bash
# Ships a newly trained model, unless it is significantly worse than the alias `production`.
#
#   gate.sh MODEL OUT [options of `paddock compare`, such as --conversations FILE]
#
# OUT gets report.html and comparison.json, and on success the folder `package`.
# The exit code is 0 if the model was shipped, 3 if it is worse, and 1 after an error.
set -euo pipefail

model=${1:?Usage: gate.sh MODEL OUT [options]}
out=${2:?Usage: gate.sh MODEL OUT [options]}
shift 2
spec=${SPEC:-$(dirname "$0")/spec.yaml}

paddock alias production  # Without a baseline, fail before the deployment.
mkdir -p "$out"
record=$(paddock submit "$model" --spec "$spec" --json)
id=$(python3 -c 'import json, sys; print(json.load(sys.stdin)["submission_id"])' <<<"$record")

# A candidate that is not shipped leaves the arena, but keeps its weights for a closer look.
trap 'paddock deactivate "$id" --no-wait || true' EXIT
paddock compare "$id" production --fail-if-worse --report "$out/report.html" --json "$@" \
  >"$out/comparison.json"

# The alias moves last, so that production never changes in a job that fails.
paddock package "$id" "$out/package"
paddock alias production "$id"
trap - EXIT
