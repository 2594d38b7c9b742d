import copy
import time

import pytest

import samebits as sb
from samebits.chimeras.searching import search_inputs


def test_the_verdict_comes_first_and_what_is_skipped_is_listed(classifier, images):
    verdicts = []
    result = sb.audit(classifier, images[:4], ["eager", "openblas"], budget=0, on_verdict=verdicts.append)
    assert (verdicts, result.verdict, result.chimeras) == ([result.comparison], "rounding", [])
    assert "time budget" in result.skipped[0]


def test_a_faulty_backend_does_not_stop_the_search_on_another(classifier, images):
    wrong = sb.Backend.from_callable(lambda x: -classifier(x), "wrong")
    result = sb.audit(classifier, images[:4], ["eager", wrong, "openblas"])
    assert (result.verdict, len(result.chimeras)) == ("fault", 4)
    assert any("search on wrong" in each for each in result.skipped)


def test_a_model_without_classes_is_compared_and_not_searched(x):
    result = sb.audit(lambda x: (x @ x.T).sum(1), x, ["eager", "eager"])
    assert result.verdict == "identical"
    assert ("the scan, which needs" in result.skipped[0], "class scores" in result.skipped[1]) == (True, True)


def test_a_fault_is_located_within_the_budget_or_listed_as_skipped(mlp, x):
    served = copy.deepcopy(mlp)
    served[2].bias.data += 1
    on = ["eager", sb.Backend.from_callable(served)]
    result = sb.audit(mlp, iter([x]), on)
    assert (result.to_dict()["module"], result.location.confirmed, "Located in 2" in str(result)) == ("2", True, True)
    result = sb.audit(mlp, x, on, budget=0)
    assert (result.module, result.skipped[0]) == (None, "in locate, the cause, as the time budget ran out.")


def test_without_a_finding_nothing_is_located(mlp, x):
    assert sb.audit(mlp, x, ["eager", "eager:dtype=f64"], budget=0).location is None


def test_one_searchs_compile_time_is_not_charged_to_the_next(classifier, images, monkeypatch):
    budgets = []

    def slow_to_compile(*arguments):
        budgets.append(arguments[-1].budget)
        time.sleep(1)
        return search_inputs(*arguments)

    monkeypatch.setattr("samebits.workflows.audit_steps.search_inputs", slow_to_compile)
    result = sb.audit(classifier, images[:1], ["eager", "openblas", "openblas"], budget=1)
    assert (budgets, len(result.searches)) == (pytest.approx([0.5, 0.5]), 2)
