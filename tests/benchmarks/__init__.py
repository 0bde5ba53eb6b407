"""Benchmarks beside the peers: `python -m tests.benchmarks [NAME...]`. They print figures and assert nothing."""
