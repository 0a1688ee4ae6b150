"""The benchmark's arithmetic. Nothing here is timed."""

import pytest

from benchmarks import harness


def test_a_small_pass_that_stalls_does_not_raise_the_rate():
    passes = iter([{"wall": 2.9, "cpu": 2.0}, {"wall": 1.0, "cpu": 1.5}, {"wall": 1.2, "cpu": 1.0}])
    fixed = harness.fixed_cost(lambda: next(passes))
    assert harness.rates(20e6, {"wall": 3.0, "cpu": 5.0}, fixed) == {"wall": 10, "cpu": 5}


def test_a_pass_no_longer_than_its_fixed_cost_has_no_rate():
    with pytest.raises(RuntimeError, match="larger corpus"):
        harness.rates(20e6, {"wall": 1.0}, {"wall": 1.1})
