"""What type checkers and the libraries see of the package."""

import ast
import importlib
import re

import pytest
import torch
from torch.testing import assert_close

import gkd_plus
from gkd_plus.core import _onednn
from gkd_plus.models.fast import onednn
from tests.ranks.launch import ROOT


def test_type_checkers_and_lazy_loading_know_the_same_names():
    source = ast.parse((ROOT / "gkd_plus/__init__.py").read_text())
    imports = [node for node in ast.walk(source) if isinstance(node, ast.ImportFrom) and node.level]
    homes = {alias.name: f".{node.module}" for node in imports for alias in node.names}
    assert sorted(homes) == sorted(gkd_plus.__all__)
    for name, module in homes.items():
        assert getattr(gkd_plus, name) is getattr(importlib.import_module(module, "gkd_plus"), name)
    assert re.fullmatch(r"\d+\.\d+\.\d+", gkd_plus.__version__)


@pytest.mark.parametrize(
    "hook",
    "_get_dataloader _prepare_inputs _prepare_input _get_collator_with_removed_columns _prepare_dataset _save "
    "_prepare_for_training _save_checkpoint _save_rng_state _load_from_checkpoint _issue_warnings_after_load "
    "_run_epoch _get_output_dir _get_num_items_in_batch".split(),
)
def test_the_protected_hooks_that_we_override_or_call_exist(hook):
    """An override of a hook that a library has renamed would silently never run."""
    assert any(hook in vars(base) for base in gkd_plus.SFTTrainer.__mro__ if not base.__module__.startswith("gkd_plus"))


def test_decoding_needs_no_private_onednn_operator(monkeypatch):
    linear, hidden = torch.nn.Linear(8, 4), torch.randn(3, 8)
    with torch.no_grad():
        assert_close(onednn.for_few_rows(linear)(hidden), linear(hidden))
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    monkeypatch.setattr(_onednn, "_HAS_ONEDNN", False)  # As a build without the operators would have found on import.
    assert onednn.for_few_rows(linear) is linear
