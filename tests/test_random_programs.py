"""A quick batch of the programs in `random_programs`."""

import contextlib

import pytest
from random_programs import Runner, source_of


@pytest.mark.parametrize("start", range(0, 100, 25))
@pytest.mark.slow
def test_random_programs_match_eager(start):
    runner = Runner()
    for seed in range(start, start + 25):
        assert runner.outcome(seed) == "equal", source_of(seed)


@pytest.mark.slow
def test_without_the_transform_most_do_not():
    runner, right = Runner(), 0
    for seed in range(20):
        with contextlib.suppress(RuntimeError):  # A kernel that misreads may also run off its memory.
            right += runner.outcome(seed, fixed=False) == "equal"
    assert 0 < right < 10
