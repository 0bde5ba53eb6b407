import sys
import time
from importlib import import_module
from unittest.mock import Mock

import numpy as np
import torch
from torch_fidelity import metric_fid, metric_kid, metric_prc

from tasks.metrics import Evidence, Features
from tests.scorer.scoring import entry

DEVICE = torch.device(sys.argv[1])


def ours(names, first, second, detailed):
    sets = Features(first, DEVICE), Features(second, DEVICE)
    metrics = [entry("metrics", name) for name in names]
    shared = [m.get("options", {}) for m in metrics], {}
    evidence = (Evidence([sets[0]], sets[1], m.get("options", {}), detailed, Mock(), {}, *shared) for m in metrics)
    return [import_module(m["entry"]).measure(e).value for m, e in zip(metrics, evidence, strict=True)]


def their_fid(first, second):
    statistics = map(metric_fid.fid_features_to_statistics, (first, second))
    return list(metric_fid.fid_statistics_to_metric(*statistics, verbose=False).values())


PEERS = {
    ("fid",): their_fid,
    ("kid",): lambda *sets: [metric_kid.kid_features_to_metric(*sets, verbose=False)["kernel_inception_distance_mean"]],
    ("precision", "recall"): lambda *sets: list(metric_prc.prc_features_to_metric(*sets, verbose=False).values())[:2],
}


def timed(work, *arguments):
    started = time.perf_counter()
    return work(*arguments), time.perf_counter() - started


for count in map(int, sys.argv[2:]):
    random = np.random.default_rng(count)
    mixing = random.normal(size=(24, 2048))
    sets = [
        np.abs(random.normal(shift, size=(count, 24)) @ mixing + random.normal(size=(count, 2048))).astype("f4") / 10
        for shift in (0, 0.1)
    ]
    for names, peer in PEERS.items():
        (values, plain), (_, detailed) = (timed(ours, names, *sets, with_interval) for with_interval in (False, True))
        theirs, seconds = timed(peer, *map(torch.from_numpy, sets))
        print(f"2 × {count:,}, {' and '.join(names)}: {plain:.2f} s, with the interval {detailed:.2f} s;", end=" ")
        print(f"torch-fidelity {seconds:.2f} s. Values {np.round(values, 6)} and {np.round(theirs, 6)}", flush=True)
