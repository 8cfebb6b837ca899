"""Seeded simulations: the intervals must hold the truth as often as they claim."""

import numpy as np
import pytest

from trainperf.analysis import stats

TRIES = 2000


def holds(estimate, truth):
    return estimate.low <= truth <= estimate.high


def noise(rng, kind, count):
    heavy = rng.standard_t(3, count) / 3**0.5
    return {"normal": rng.normal(size=count), "heavy": heavy}[kind]


@pytest.mark.parametrize("kind", ["normal", "heavy"])
@pytest.mark.parametrize("spread", [0.004, 0.01, 0.015, 0.02, 0.1])
def test_stopping_when_tight_keeps_the_error_rate(spread, kind):
    rng, covered = np.random.default_rng(0), 0
    for _ in range(TRIES // 2):
        rates = (0.9 * np.exp(spread * noise(rng, kind, 25))).tolist()
        for rounds in range(stats.MIN_ROUNDS, 26):
            if stats.is_tight(estimate := stats.paired_ratio(rates[:rounds], [1] * rounds), rounds):
                break
        covered += holds(estimate, 0.9)
    assert covered / (TRIES // 2) >= 0.945


@pytest.mark.parametrize(("between", "within", "shortest", "longest"), [(0.07, 0.02, 0, 0.3), (0.005, 0.1, 0.8, 9)])
def test_rounds_are_short_where_the_noise_lies_between_processes(between, within, shortest, longest):
    rng = np.random.default_rng(3)
    halves = rng.normal(0, between, (60, 1)) + rng.normal(0, within * 2**0.5, (60, 2))
    seconds = stats.round_seconds(halves.mean(1).tolist(), (halves[:, 0] - halves[:, 1]).tolist(), 0.4, overhead=0.4)
    assert shortest < seconds < longest


def test_rounds_whose_length_follows_the_noise_keep_the_error_rate():
    rng, covered = np.random.default_rng(4), 0
    for _ in range(300):
        ratios, drifts, lengths = [], [], []
        while sum(lengths) + 0.4 * len(lengths) < 16:
            seconds = stats.round_seconds(ratios, drifts, np.mean(lengths), 0.4) if len(ratios) >= 4 else 0.4
            lengths.append(min(1, max(0.2, seconds)))
            first, second = rng.normal(0, 0.04) + rng.normal(0, 0.03 / (lengths[-1] / 2) ** 0.5, 2)
            ratios.append((first + second) / 2)
            drifts.append(first - second)
        covered += holds(stats.paired_ratio(np.exp(ratios).tolist(), [1] * len(ratios)), 1)
    assert covered / 300 >= 0.95


def faulting_rounds(rng, count, extra_faults=0):
    """Each page fault costs a step 0.006% more. Without them the speedup is 0.9."""
    faults = rng.gamma(4, 600, (2, count)) + np.array([[extra_faults], [0]])
    side, baseline = np.exp(0.03 * noise(rng, "heavy", 2 * count)).reshape(2, -1) / (1 + 6e-5 * faults)
    return (0.9 * side).tolist(), baseline.tolist(), (faults[0] - faults[1]).tolist()


@pytest.mark.parametrize("count", [8, 25])
def test_allowing_for_luck_narrows_the_interval_and_keeps_the_error_rate(count):
    rng = np.random.default_rng(5)
    tries = [faulting_rounds(rng, count) for _ in range(TRIES // 2)]
    plain = [stats.paired_ratio(side, baseline) for side, baseline, _ in tries]
    allowed = [stats.paired_ratio(side, baseline, covariate=covariate) for side, baseline, covariate in tries]
    assert np.mean([holds(estimate, 0.9) for estimate in allowed]) >= 0.945
    assert np.median([(a.high - a.low) / (p.high - p.low) for a, p in zip(allowed, plain, strict=True)]) < 0.6


def test_a_side_that_truly_faults_more_pays_for_it():
    side, baseline, covariate = faulting_rounds(np.random.default_rng(6), 25, extra_faults=3000)
    assert stats.paired_ratio(side, baseline, covariate=covariate) == stats.paired_ratio(side, baseline)
    assert stats.paired_ratio(side, baseline, covariate=[0] * 25) == stats.paired_ratio(side, baseline)


def test_many_comparisons_share_the_error_rate():
    rng, wrong = np.random.default_rng(1), 0
    for _ in range(500):
        baseline, *others = np.exp(0.1 * rng.normal(size=(11, 6))).tolist()
        wrong += any(stats.verdict(stats.paired_ratio(rates, baseline, 10)) in ("faster", "slower") for rates in others)
    assert wrong / 500 <= 0.05


@pytest.mark.parametrize(("counts", "spreads"), [((2, 2), (0.1, 0.1)), ((2, 8), (0.2, 0.02)), ((3, 5), (0.05, 0.1))])
def test_separate_runs(counts, spreads):
    rng, covered = np.random.default_rng(2), 0
    for _ in range(TRIES):
        rates, baseline = (
            np.exp(spread * rng.normal(size=count)) for count, spread in zip(counts, spreads, strict=True)
        )
        covered += holds(stats.ratio_of((1.3 * rates).tolist(), baseline.tolist()), 1.3)
    assert 0.94 <= covered / TRIES < 0.999


def test_paired_differences():
    rng = np.random.default_rng(3)
    assert 0.935 < np.mean([holds(stats.mean_of(rng.normal(2, 1, 3).tolist()), 2) for _ in range(TRIES)]) < 0.965


def test_one_run_a_side_has_no_interval():
    for estimate in (stats.ratio_of([200], [100]), stats.ratio_of([200], [99, 101]), stats.paired_ratio([200], [100])):
        assert estimate == (pytest.approx(2, rel=0.01), None, None) and stats.verdict(estimate) == "inconclusive"


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [
        (0.98, 1.02, "same"),
        (1.001, 1.02, "same"),
        (1.01, 1.2, "faster"),
        (0.8, 0.99, "slower"),
        (0.9, 1.01, "inconclusive"),
    ],
)
def test_verdicts(low, high, verdict):
    assert stats.verdict(stats.Estimate((low + high) / 2, low, high)) == verdict
