"""Teachers of many architectures, loaded sharded from their folders, against transformers' own whole load."""

import weakref
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.testing import assert_close
from transformers import AutoConfig

from gkd_plus.core._compat import saving_on_any_rank
from gkd_plus.core.distributed import full_tensor, gathered, rank, reshard, together, world_size
from gkd_plus.models.loading import sharding
from gkd_plus.models.loading.weights import load_teacher
from tests import architectures
from tests.ranks.setting import held_share

# One for each way in which transformers renames, joins, splits, stacks or ties weights as it loads them.
CONVERTED = [
    *(f"AutoModelForCausalLM/{kind}" for kind in "gpt_neox mixtral kimi_linear zamba2 qwen3_5".split()),
    *(f"AutoModelForImageTextToText/{kind}" for kind in "llava mistral3 qwen2_5_vl qwen3_5 qwen3_vl_moe".split()),
]


def compare(name, folder, whole, offload=False):
    sees = "ImageText" in name or None
    info, accelerator = SimpleNamespace(config=AutoConfig.from_pretrained(folder), image_inputs=sees), SimpleNamespace()
    accelerator.device = torch.device("cpu")
    sharded = load_teacher(str(folder), info, {}, True, offload, accelerator)
    assert type(whole) in type(sharded).__mro__
    assert sum(gathered([held_share(sharded)])) < 1.01
    with torch.no_grad():
        logits = [torch.manual_seed(0) and m(**architectures.text_inputs(m.config)).logits for m in (sharded, whole)]
    reshard(sharded)
    weights = {key: full_tensor(value) for key, value in sharded.state_dict().items()}
    assert_close(*logits, rtol=1e-5, atol=1e-5)
    assert_close(weights, dict(whole.state_dict()), rtol=0, atol=0)


def saved_and_loaded(name, folder):
    model = architectures.build(name)
    with saving_on_any_rank(model):
        model.save_pretrained(folder)
    whole, report = architectures.auto_class(name).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"], "transformers cannot load what it has saved."
    return whole


def teachers_whose_weights_are_converted(at):
    right, seen, alive = sharding._own_slice, [], []

    def watched(weight):
        seen.append(weakref.ref(weight.untyped_storage()))
        alive.append(sum(each() is not None for each in seen))
        return right(weight)

    for index, name in enumerate(CONVERTED if world_size() > 1 else ()):
        folder = at.folder / str(rank()) / name
        with patch.object(sharding, "_own_slice", watched):
            compare(name, folder, saved_and_loaded(name, folder), offload=index % 2)
    assert max(alive, default=0) <= 4  # The file, and what one conversion makes. No rank holds the whole model.
    return {}


def every_architecture(at):
    verdicts = {}
    for name in architectures.EVERY:
        print(name, flush=True)  # In case a rank crashes.
        folder = at.folder / str(rank()) / name
        try:
            with together():
                whole = saved_and_loaded(name, folder)
        except Exception:
            continue
        try:
            verdicts[name] = compare(name, folder, whole)
        except Exception as error:
            verdicts[name] = f"{type(error).__name__}: {error}"[:300]
    return verdicts
