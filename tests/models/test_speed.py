"""What makes the layers quicker, against the libraries' own code."""

import copy
import pickle
import shutil
from importlib.util import find_spec

import pytest
import torch
from peft import get_peft_model
from torch.testing import assert_close
from transformers.models.llama import modeling_llama

from gkd_plus.models.fast import onednn
from gkd_plus.models.fast.lora import use_lean_lora
from tests import tiny

IDS = torch.arange(5, 26).view(3, 7)


def logits_and_gradients(model, autocast=False, **inputs):
    torch.manual_seed(0)
    with torch.autocast("cpu", enabled=autocast):
        logits = model(input_ids=IDS, use_cache=False, **inputs).logits.float()
    return logits, torch.autograd.grad(logits.square().mean(), [p for p in model.parameters() if p.requires_grad])


def kept_for_backward(model, **options):
    """In bytes, without the weights."""
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        logits_and_gradients(model, **options)
    return sum(tensor.untyped_storage().nbytes() for tensor in kept.values())


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("kind", ["qwen2", "gpt2"])
@pytest.mark.parametrize("options", [{}, {"use_rslora": True, "lora_dropout": 0.3, "bias": "all"}, {"use_dora": True}])
def test_lean_lora_has_pefts_logits_and_gradients(kind, options, sharded):
    model = get_peft_model(tiny.model(kind), tiny.lora(**options)).double().train()
    model.activation_checkpointing_enable()
    expected = logits_and_gradients(model)
    use_lean_lora(model, sharded)
    for each in (model, copy.deepcopy(model)):
        assert_close(logits_and_gradients(each), expected, rtol=1e-5, atol=1e-6)


def test_lean_lora_follows_what_peft_is_told_later():
    plain = get_peft_model(tiny.model(), tiny.lora()).eval()
    plain.add_adapter("other", tiny.lora())
    lean = copy.deepcopy(plain)
    use_lean_lora(lean, sharded=False)

    def logits(model):
        found = [model(input_ids=IDS, adapter_names=["other", "__base__", "default"]).logits]
        with model.disable_adapter():
            found.append(model(input_ids=IDS).logits)
        model.base_model.set_adapter(["default", "other"])
        found.append(model(input_ids=IDS).logits)
        model.merge_adapter()
        return [*found, model(input_ids=IDS).logits]

    assert_close(logits(lean), logits(plain), rtol=0, atol=0)


def test_lean_lora_calls_every_hook():
    model, called = get_peft_model(tiny.model(), tiny.lora()), []
    use_lean_lora(model, sharded=False)
    mlp = model.get_base_model().model.layers[1].mlp
    mlp.up_proj.lora_B["default"].register_forward_pre_hook(lambda *_: called.append("before"))
    mlp.down_proj.base_layer.register_full_backward_hook(lambda *_: called.append("backward"))
    logits_and_gradients(model)
    assert called == ["before", "backward"]


def test_lean_lora_keeps_less_under_autocast_and_rounds_no_adapter_without_it():
    plain = get_peft_model(tiny.model().bfloat16(), tiny.lora())
    lean = copy.deepcopy(plain)
    use_lean_lora(lean, sharded=False)
    assert_close(logits_and_gradients(lean), logits_and_gradients(plain), rtol=0, atol=0)
    found, expected = (logits_and_gradients(model, autocast=True)[0] for model in (lean, plain))
    assert (found - expected).norm() < 0.05 * expected.norm()
    assert kept_for_backward(lean, autocast=True) < kept_for_backward(plain, autocast=True)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
@pytest.mark.parametrize("lora", [False, True])
def test_onednn_has_torchs_logits_and_gradients(lora, monkeypatch):
    monkeypatch.setattr(onednn, "_LEAST_WEIGHTS", 100)
    model = tiny.model("olmo", clip_qkv=2.0, attention_bias=True)  # It changes its layers' outputs in place.
    model = get_peft_model(model, tiny.lora()) if lora else model
    expected = logits_and_gradients(model)
    use_lean_lora(model, sharded=False)
    onednn.use_onednn(model)
    with torch.profiler.profile() as profile:
        assert_close(logits_and_gradients(model), expected, rtol=1e-3, atol=1e-4)
    assert "mkldnn::_linear_pointwise" in {event.key for event in profile.key_averages()}
    doubled = (copy.deepcopy(model) if lora else pickle.loads(pickle.dumps(model))).double()
    assert_close(logits_and_gradients(doubled)[0], expected[0], rtol=1e-3, atol=1e-4)


@pytest.mark.skipif(not (torch.backends.mkldnn.is_available() and shutil.which("c++")), reason="needs oneDNN and C++")
def test_a_user_can_still_compile_a_layer_that_uses_onednn():
    torch.manual_seed(0)
    layer, hidden = torch.nn.Linear(256, 300), torch.randn(2, 5, 256, requires_grad=True)

    def results():
        output = layer(hidden)
        return output, torch.autograd.grad(output.square().sum(), [hidden, *layer.parameters()])

    expected = results()
    onednn.use_onednn(layer)
    layer.forward = torch.compile(layer.forward, dynamic=True, fullgraph=True)
    assert_close(results(), expected, rtol=1e-3, atol=1e-4)


def update(zoo, folder, **options):
    options |= {"lmbda": 0.5, "seq_kd": True, "temperature": 0.0, "gradient_accumulation_steps": 2, "max_steps": 3}
    trainer = tiny.gkd(zoo, folder, data=tiny.chats(21), trainer={"peft_config": tiny.lora()}, **options)
    return trainer, tiny.trained(trainer)


def test_torch_compile_compiles_both_models_layers_and_not_again_for_each_batch(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr(onednn, "_LEAST_WEIGHTS", 100)
    counts = torch._dynamo.utils.counters["stats"]
    torch.compiler.reset()
    counts.clear()
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        trainer, weights = update(zoo, tmp_path / "compiled", torch_compile_backend="aot_eager", learning_rate=0.05)
        graphs = counts["unique_graphs"]
        trainer.train_dataset = tiny.chats(21, seed=5)
        trainer.train()
    assert 0 < graphs == counts["unique_graphs"]
    for model in (trainer.model.get_base_model(), trainer.teacher_model):
        assert all(layer._compiled_call_impl for layer in model.model.layers)
    assert_close(weights, update(zoo, tmp_path / "plain", learning_rate=0.05)[1], rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_torch_compile_compiles_no_more_for_a_deep_model_than_for_a_shallow_one(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr(onednn, "_LEAST_WEIGHTS", 100)
    counts = torch._dynamo.utils.counters["stats"]

    def graphs(layers):
        torch.compiler.reset()
        counts.clear()
        student, teacher = (tiny.model(num_hidden_layers=layers) for _ in range(2))
        parts = {"peft_config": tiny.lora(), "processing_class": tiny.tokenizer()}
        tiny.gkd(zoo, tmp_path, student, teacher, trainer=parts, torch_compile_backend="eager").train()
        return counts["unique_graphs"]

    assert 0 < graphs(2) == graphs(5)


@pytest.mark.skipif(not find_spec("liger_kernel"), reason="Liger is only for Linux")
def test_the_teacher_gets_the_layer_kernels_of_liger_that_are_asked_for(zoo, tmp_path, monkeypatch):
    """Triton's interpreter cannot run them."""
    for name in ("apply_rotary_pos_emb", "LlamaRMSNorm", "LlamaMLP"):  # Liger replaces these for the whole process.
        monkeypatch.setattr(modeling_llama, name, getattr(modeling_llama, name))
    teacher = tiny.gkd(zoo, tmp_path, use_liger_kernel=True, liger_kernel_config={"rms_norm": False}).teacher_model
    assert teacher.model.layers[0].mlp.forward.__module__.startswith("liger_kernel")
    assert all(each.forward.__module__.startswith("transformers") for each in (teacher, teacher.model.norm))


@pytest.mark.skipif(not find_spec("liger_kernel"), reason="Liger is only for Linux")
def test_an_offloaded_teacher_keeps_its_own_layers(zoo, tmp_path, caplog):
    teacher = tiny.gkd(zoo, tmp_path, use_liger_kernel=True, teacher_offload=True).teacher_model
    assert "leave the teacher as it is" in caplog.text and teacher(IDS).logits.isfinite().all()


@pytest.mark.parametrize("checkpointing", [False, True])
def test_compiled_layers_still_run_once_auto_has_measured_them(zoo, tmp_path, monkeypatch, checkpointing):
    runs, compile_module = [], torch.nn.Module.compile

    def backend(graph, inputs, **options):
        return lambda *args: runs.append(torch.is_grad_enabled()) or graph(*args)

    torch.compiler.reset()
    monkeypatch.setattr(torch.nn.Module, "compile", lambda each, **_: compile_module(each, backend=backend))
    options = {"micro_batch_tokens": "auto", "activation_checkpointing": checkpointing, "max_steps": 1}
    models, parts = (tiny.model(layers=1), tiny.model(layers=1)), {"processing_class": tiny.tokenizer()}
    tiny.gkd(zoo, tmp_path, *models, trainer=parts, torch_compile_backend="eager", **options).train()
    assert set(runs) == {False, True}  # The teacher's and the student's.
