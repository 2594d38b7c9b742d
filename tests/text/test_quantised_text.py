import pytest
from helpers import against, rounded


def test_a_language_model_is_held_to_its_kl_divergence(llama, prompts):
    served = rounded(llama.module)
    result = against(llama, prompts, served, dtype="int8", new_tokens=4, max_kl=0.1)
    cost = result.pairs[0].cost
    assert (result.verdict, result.ok, cost.sqnr, cost.kl.samples) == ("quantisation", True, None, len(prompts))
    assert 0 < cost.kl.low < cost.kl.value < cost.kl.high < 0.1
    assert cost.top_token_agreement > 0.8
    for limit, verdict in ((cost.kl.low / 2, "quantisation"), (cost.kl.value * 1.01, "inconclusive")):
        result = against(llama, prompts, served, dtype="int8", new_tokens=4, decode=0, max_kl=limit)
        assert (result.verdict, result.ok) == (verdict, False)


@pytest.mark.parametrize("only_decoding", [False, True])
def test_a_language_model_that_ignores_its_tokens_is_a_fault(llama, prompts, only_decoding):
    served = rounded(llama.module)

    def deaf(input_ids, **keywords):
        hears = only_decoding and input_ids.shape[1] > 1
        return served(input_ids=input_ids if hears else input_ids * 0 + 5, **keywords)

    result = against(llama, prompts, deaf, dtype="int8", new_tokens=4)
    assert (result.verdict, "decoding" in result.faults[0].message) == ("fault", only_decoding)
