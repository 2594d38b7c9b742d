import time

from samebits.timing import Budget, best_seconds


def test_a_slow_first_run_is_not_what_is_reported():
    pauses = iter([0.2])
    assert best_seconds(lambda: time.sleep(next(pauses, 0))) < 0.2


def test_a_step_that_overruns_its_share_takes_only_that():
    budget = Budget(0.04)
    with budget.share(1 / 4) as seconds:
        time.sleep(0.05)
    assert (seconds, budget.left) == (0.01, 0.03)
