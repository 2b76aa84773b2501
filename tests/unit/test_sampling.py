"""What a histogram gets of a high rate."""

import random

import pytest

from mlflow_triton.runtime.host.sampling import Sampler


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)


def picked(ticks):
    """`ticks` has the counts of each tenth of a second."""
    sampler = Sampler()
    return [sampler.pick(counts, number / 10) for number, counts in enumerate(ticks)]


@pytest.mark.parametrize("ticks", [[{0.5: 1000}] * 3, [{0.5: 5}] * 5000], ids=["a burst", "a low rate"])
def test_it_gets_every_value(ticks):
    assert list(map(len, picked(ticks))) == [counts[0.5] for counts in ticks]


def test_a_high_rate_gives_50_a_second():
    assert sum(map(len, picked([{0.5: 800}] * 700)[100:])) == pytest.approx(50 * 60, rel=0.02)


def test_a_short_stall_keeps_its_share_of_the_requests():
    values = [value for tick in picked(([{0.005: 300}] * 90 + [{1.5: 5}] * 10) * 30)[100:] for value in tick]
    assert values.count(1.5) / len(values) == pytest.approx(50 / 27_050, rel=0.5)
