import samebits as sb


def test_the_verdict_comes_first_and_what_is_skipped_is_listed(classifier, images):
    verdicts = []
    result = sb.audit(classifier, images[:4], ["eager", "openblas"], budget=0, on_verdict=verdicts.append)
    assert (verdicts, result.verdict, result.chimeras) == ([result.comparison], "rounding", [])
    assert "time budget" in result.skipped[0]


def test_a_faulty_backend_does_not_stop_the_search_on_another(classifier, images):
    wrong = sb.Backend.from_callable(lambda x: -classifier(x), "wrong")
    result = sb.audit(classifier, images[:4], ["eager", wrong, "openblas"])
    assert (result.verdict, len(result.chimeras)) == ("fault", 4)
    assert "search on wrong" in result.skipped[0]


def test_a_model_without_classes_is_compared_and_not_searched(x):
    result = sb.audit(lambda x: (x @ x.T).sum(1), x, ["eager", "eager"])
    assert (result.verdict, "class scores" in result.skipped[0]) == ("identical", True)
