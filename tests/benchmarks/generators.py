"""SANA 600M and SD1.5 at their real sizes, with random weights, beside stock diffusers."""

from tests.benchmarks.timing import DEVICE, run_inside


def main():
    run_inside("generator", "generators.py", DEVICE.kind)
