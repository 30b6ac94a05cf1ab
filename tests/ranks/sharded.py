"""Teachers of many architectures, loaded sharded from their folders, against transformers' own whole load."""

import weakref
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoConfig

from gkd_plus.core._compat import outside_student_sharding, saving_on_any_rank
from gkd_plus.core.distributed import full_tensor, gathered, rank, reshard, together, world_size
from gkd_plus.models.loading import sharding
from gkd_plus.models.loading.weights import load_teacher
from tests import architectures
from tests.ranks.setting import held_share, outcome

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


@contextmanager
def no_rank_holds_the_model(most=4):
    """Of the whole weights, only the file and what one conversion makes may exist at a time."""
    right, seen, alive = sharding._own_slice, [], []

    def watched(weight):
        seen.append(weakref.ref(weight.untyped_storage()))
        alive.append(sum(each() is not None for each in seen))
        return right(weight)

    with patch.object(sharding, "_own_slice", watched):
        yield
    assert len(alive) > 2 * most >= 2 * max(alive)


def teachers_whose_weights_are_converted(at):
    for index, name in enumerate(CONVERTED if world_size() > 1 else ()):
        folder = at.folder / str(rank()) / name
        whole = saved_and_loaded(name, folder)
        with no_rank_holds_the_model():
            compare(name, folder, whole, offload=index % 2)
    return {}


def as_fp8(weights):
    """In blocks of 8 by 8, each expert apart, as DeepSeek and Qwen publish theirs. `weights` are rounded in place."""
    stored = dict(weights)
    for name in (name for name in weights if name.endswith("_proj.weight")):
        blocks = weights[name].unflatten(1, (-1, 8)).unflatten(0, (-1, 8))
        scales = 2 ** (blocks.abs().amax((1, 3), keepdim=True) / 400).log2().ceil()
        rounded = (blocks / scales).to(torch.float8_e4m3fn)
        blocks.copy_(rounded.float() * scales)
        stored |= {name: rounded.view(weights[name].shape), f"{name}_scale_inv": scales[:, 0, :, 0].contiguous()}
    return stored, {"quant_method": "fp8", "weight_block_size": [8, 8], "activation_scheme": "dynamic"}


def as_mxfp4(weights):
    """Random codes for the experts, two to a byte and 32 to a scale, as in gpt-oss. `weights` get their values."""
    stored, grid = dict(weights), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in (name for name in weights if name.endswith(("gate_up_proj", "down_proj"))):
        experts, inputs, outputs = stored.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
        powers = torch.randint(120, 123, codes.shape[:3], dtype=torch.uint8)
        values = torch.cat([grid, -grid])[codes.long()] * 2.0 ** (powers[..., None] - 127.0)
        weights[name] = values.flatten(2).mT.contiguous()
        stored |= {f"{name}_blocks": codes[..., ::2] + 16 * codes[..., 1::2], f"{name}_scales": powers}
    return stored, {"quant_method": "mxfp4"}


def save_quantized(kind, folder):
    """Returns the folders of a quantized teacher, and of a plain one with the same values."""
    with outside_student_sharding():
        model = architectures.build(f"AutoModelForCausalLM/{kind}", intermediate_size=32, initializer_range=0.3)
    for each in ("quantized", "plain"):
        with saving_on_any_rank(model):
            model.save_pretrained(folder / each)
    weights = {name: each.clone() for name, each in load_file(folder / "plain/model.safetensors").items()}
    stored, model.config.quantization_config = (as_mxfp4 if kind == "gpt_oss" else as_fp8)(weights)
    model.config.save_pretrained(folder / "quantized")
    save_file(stored, folder / "quantized/model.safetensors")
    save_file(weights, folder / "plain/model.safetensors")
    return str(folder / "quantized"), str(folder / "plain")


def quantized_experts_are_sharded(at):
    """One process trains with the plain teachers."""
    results = {}
    for kind in ("qwen3_moe", "gpt_oss"):
        quantized, plain = save_quantized(kind, at.folder / str(rank()) / kind)
        with no_rank_holds_the_model() if world_size() > 1 else nullcontext():
            trainer = at.gkd(teacher=quantized if world_size() > 1 else plain, teacher_sharding="shard", max_steps=1)
        assert held_share(trainer.teacher_model) < 1.1 / world_size()
        results[kind] = outcome(trainer, evaluate=False)
    return {"update": torch.cat([each.pop("update") for each in results.values()])} | results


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
