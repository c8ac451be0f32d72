"""A fixed sample of the zoo: types that each take another road through capture."""

import pytest
from tools.zoo import try_type


@pytest.mark.parametrize("model_type", ["bart", "bert", "gemma3", "jetmoe", "mpt", "opt", "xlm"])
def test_a_default_config_compiles_with_transformers_own_count(model_type):
    outcome = try_type(model_type)
    assert (outcome.failure, outcome.unpriced) == ("", ())
