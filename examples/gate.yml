# Fails a pull request that makes the model worse. Copy it to .github/workflows/, and edit `env`.
# The machine needs `runner` on its PATH, a container engine and a GPU. See docs/ci.md.
name: Model quality

on:
  pull_request:

permissions:
  contents: read

concurrency:
  group: quality-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

env:
  # Relative to the repository's root.
  MODEL: model.py
  BASELINE: baseline.json
  OPTIONS: --task sana --samples 240 --metrics clip,image_reward
  GATES: clip,image_reward
  RUNNER_DEVICE: cuda

jobs:
  gate:
    # A pull request runs its own code on this machine, so forks are left out.
    if: github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted, linux]
    timeout-minutes: 120
    steps:
      - name: Keep the store between jobs
        run: echo "RUNNER_HOME=$HOME/runner-store" >> "$GITHUB_ENV"

      - name: Check out the change
        uses: actions/checkout@v4
        with:
          path: change
          lfs: true
          persist-credentials: false

      # The baseline comes from the base branch, so that a change cannot set its own bar.
      - name: Check out the base
        uses: actions/checkout@v4
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          path: base
          lfs: true
          persist-credentials: false

      - name: Measure the change
        working-directory: change
        run: |
          read -ra options <<< "$OPTIONS"
          runner run "${options[@]}" --model "$MODEL" --output "$RUNNER_TEMP/change"

      - name: Measure the base, if its protocol, lock or device has changed
        working-directory: change
        run: |
          read -ra options <<< "$OPTIONS"
          if runner baseline "$RUNNER_TEMP/change" "../base/$BASELINE" --check; then
            echo "BASE=$GITHUB_WORKSPACE/base/$BASELINE" >> "$GITHUB_ENV"
          else
            runner run "${options[@]}" --model "../base/$MODEL" --output "$RUNNER_TEMP/base"
            echo "BASE=$RUNNER_TEMP/base" >> "$GITHUB_ENV"
          fi

      - name: Gate
        run: |
          runner compare "$BASE" "$RUNNER_TEMP/change" --fail-if-worse "$GATES" --output "$RUNNER_TEMP/result"

      - name: Write the summary, and a baseline to commit
        if: ${{ !cancelled() }}
        run: |
          if [ -f "$RUNNER_TEMP/result/summary.md" ]; then
            cat "$RUNNER_TEMP/result/summary.md" >> "$GITHUB_STEP_SUMMARY"
            runner baseline "$RUNNER_TEMP/change" "$RUNNER_TEMP/result/baseline.json"
          fi

      - name: Keep the report
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: quality-report
          path: ${{ runner.temp }}/result
          if-no-files-found: ignore

      - name: Shrink the store
        if: ${{ !cancelled() }}
        run: runner gc --max-size 100GB
