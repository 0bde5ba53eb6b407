import numpy as np
import pytest

from runner.evaluators import clock_rng_seed, measurement_identity, tensor_digest
from runner.genode.identities import clock_request_id
from tests.vectors import cases


@pytest.mark.parametrize(("given", "expected"), cases("measurement_identity"))
def test_measurement_identity(given, expected):
    assert measurement_identity(given | {"nfe": 4}) == expected


@pytest.mark.parametrize(("given", "expected"), cases("tensor_digest"))
def test_tensor_digest(given, expected):
    array = np.array(given["values"], given["dtype"]).reshape(given["shape"])
    assert tensor_digest(array) == tensor_digest(np.asfortranarray(array)) == expected


@pytest.mark.parametrize(("given", "expected"), cases("clock_identity"))
def test_clock_identity(given, expected):
    request_id = clock_request_id(given, given["member"], given["replicate"])
    assert request_id == expected["clock_request_id"]
    assert clock_rng_seed(given["clock_seed"], request_id) == expected["rng_seed"]
