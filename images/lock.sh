#!/usr/bin/env bash
# Write the hashed locks. Arguments go to `uv pip compile`, for example --upgrade.
set -euo pipefail
cd "$(dirname "$0")"
compile=(uv pip compile --quiet --universal --python-version 3.11 --fork-strategy fewest
         --generate-hashes --no-header --no-annotate "$@")

"${compile[@]}" torch/requirements.in -o torch/requirements.lock
compile+=(--constraints torch/requirements.lock)
"${compile[@]}" geo/requirements.in -o geo/requirements.lock

# These stand on the torch layer, and leave its packages out.
mapfile -t shared < <(sed -n 's/^\([a-z0-9-]*\)==.*/--no-emit-package=\1/p' torch/requirements.lock)
compile+=("${shared[@]}")
"${compile[@]}" generator/requirements.in -o generator/requirements.lock
"${compile[@]}" scorer/requirements.in -o scorer/requirements.lock \
    --overrides scorer/overrides.txt --excludes scorer/excludes.txt
"${compile[@]}" bezier/requirements.in -o bezier/requirements.lock
