# `just` comes with the dev extra: .venv/bin/just
export PATH := justfile_directory() / ".venv/bin:" + env("PATH")

# List the recipes.
default:
    @just --list

# Make .venv, with the runner and its development tools.
setup:
    python3 -m venv .venv
    pip install -e '.[dev]'

# A real model, generated and scored.
demo *options:
    runner run --task demo {{options}}

# All tests.
test *options:
    pytest -n 2 {{options}}

# The tests that need no torch, engine or weights.
quick *options:
    pytest -n 2 -m "not slow" {{options}}

# Style, types and import rules.
lint:
    ruff check .
    ruff format --check .
    mypy
    lint-imports

# Timings beside the peers: all, or those named (host, demo, fid, ...).
bench *names:
    python -m tests.benchmarks {{names}}

# Build every environment.
images *options:
    runner images build {{options}}

# Write the environments' locks; add --upgrade for newer versions.
lock *options:
    images/lock.sh {{options}}

# Write docs/schemas.
schemas:
    python -m tests.schemas
