"""A change to the code's structure must leave every trainer's curves and weights as they were recorded."""

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from tests.golden import runs


@pytest.fixture(scope="module")
def fixed_zoo(tmp_path_factory):
    return runs.fixed_zoo(tmp_path_factory.mktemp("fixed_zoo"))


@pytest.mark.parametrize("name", runs.RUNS)
def test_a_short_run_is_as_recorded(fixed_zoo, tmp_path, name):
    recorded = load_file(runs.FOLDER / f"{name}.safetensors")
    assert_close(runs.result(name, fixed_zoo, tmp_path), recorded, rtol=5e-5, atol=5e-6)
