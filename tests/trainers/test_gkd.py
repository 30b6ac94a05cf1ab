import dataclasses
import inspect
import math

import pytest
import torch
import trl
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, get_peft_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, GenerationConfig, TrainerCallback
from trl.experimental import gkd as trl_gkd
from trl.experimental.utils import DataCollatorForChatML

from gkd_plus import AlignmentCollator, GKDConfig, GKDTrainer, LogCompletionsCallback
from tests import reference, tiny
from tests.tiny import chat, chats, gkd, logged, weights


def test_keeps_trls_arguments_and_defaults():
    assert issubclass(GKDTrainer, trl_gkd.GKDTrainer) and issubclass(GKDConfig, trl_gkd.GKDConfig)
    theirs = list(inspect.signature(trl_gkd.GKDTrainer).parameters)
    assert list(inspect.signature(GKDTrainer).parameters)[: len(theirs)] == theirs
    ours = {field.name: field.default for field in dataclasses.fields(GKDConfig)}
    assert [each.name for each in dataclasses.fields(trl_gkd.GKDConfig) if ours[each.name] != each.default] == [
        "max_length"
    ]


@pytest.mark.parametrize(("beta", "use_lora"), [(0.0, False), (0.3, True), (0.5, False), (1.0, True)])
def test_one_step_gives_trls_weights(zoo, tmp_path, beta, use_lora):
    results = []
    for module in (trl_gkd, __import__("gkd_plus")):
        args = module.GKDConfig(str(tmp_path), **tiny.SGD, lmbda=0.0, beta=beta, gradient_accumulation_steps=2)
        names = str(zoo / "student"), str(zoo / "tied_teacher")
        peft_config = tiny.lora() if use_lora else None
        trainer = module.GKDTrainer(
            *names, args, train_dataset=chats(20), processing_class=tiny.tokenizer(), peft_config=peft_config
        )
        trainer.train()
        results.append((weights(trainer.model), logged(trainer, "loss")))
    assert_close(*results, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("padding_free", [False, True, None])
@pytest.mark.parametrize("student", ["student", "gpt2"])
def test_update_matches_the_reference_for_any_accumulation(zoo, tmp_path, student, padding_free):
    options = {"divergence": "skew_kl", "distill_temperature": 2.0, "distill_weight": 0.7, "ce_weight": 0.3}
    plain, teacher = (AutoModelForCausalLM.from_pretrained(zoo / name) for name in (student, "teacher"))
    loss = reference.causal_loss(plain, teacher, AlignmentCollator(tiny.tokenizer())(list(chats(8))), **options)
    loss.backward()
    for size in (8, 2, 1):
        split = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 8 // size}
        split |= {} if padding_free is None else {"padding_free": padding_free}
        trainer, heights = gkd(zoo, tmp_path, student, **split, **options), []
        for model in (trainer.model, trainer.teacher_model):
            model.get_input_embeddings().register_forward_hook(lambda _, ids, out, seen=heights: seen.append(len(out)))
        trainer.train()
        flat = padding_free is not False
        assert size != 8 or (8 in heights, heights[-1]) == (not flat, 1 if flat else 8)
        assert logged(trainer, "loss") == [pytest.approx(loss.item(), rel=1e-5)]
        assert_close(weights(trainer.model), {name: p - 0.5 * p.grad for name, p in plain.named_parameters()})


@pytest.mark.parametrize("collator", [AlignmentCollator, DataCollatorForChatML])
def test_a_gpt2_row_does_not_depend_on_its_neighbours(zoo, tmp_path, collator):
    tokenizer = tiny.tokenizer(padding_side="left")
    trainer = gkd(zoo, tmp_path, "gpt2", trainer={"data_collator": collator(tokenizer)})
    short, long = {"messages": chat("cat", "dog")}, {"messages": chat("the red cat runs near a tree", "a bird sings")}
    beside = trainer.data_collator([short, long])
    beside["labels"][1] = -100
    alone = trainer.data_collator([short])
    assert_close(trainer.compute_loss(trainer.model, beside), trainer.compute_loss(trainer.model, alone))


def test_logs_every_term_and_source(zoo, tmp_path):
    trainer = gkd(zoo, tmp_path, lmbda=0.5, seq_kd=True, ce_weight=0.5, max_steps=6, gradient_accumulation_steps=2)
    trainer.train()
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    for entry in logs:
        assert entry["share/student"] + entry["share/teacher"] == 1 and entry["share/dataset"] == 0
        assert 0 < entry["entropy"] < math.log(tiny.VOCAB) and 0 <= entry["top1_agreement"] <= 1
        assert 1 <= entry["completion_length"] <= 6 and entry["time/student"] > 0
        if entry["share/student"] == 1:  # No cross-entropy on the student's own samples.
            assert entry["loss"] == pytest.approx(entry["divergence"], rel=1e-5) and "cross_entropy" not in entry
        if entry["share/student"] == 0:
            assert entry["loss"] == pytest.approx(entry["divergence"] + entry["cross_entropy"] / 2, rel=1e-5)
    assert {entry["share/student"] for entry in logs} == {0, 0.5, 1}


def test_on_policy_training_lowers_the_divergence(zoo, tmp_path):
    options = {"optim": "adamw_torch", "learning_rate": 0.02, "max_steps": 15, "lmbda": 1.0}
    prompts = Dataset.from_list([{"prompt": chat(question)} for question, _ in tiny.pairs(16)])
    trainer = gkd(zoo, tmp_path, data=prompts, trainer={"eval_dataset": prompts}, **options)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < 0.9 * before


def test_infinite_divergence_stops_before_the_update(zoo, tmp_path):
    def teacher():
        model = tiny.model("phi", seed=1)
        model.lm_head.bias.data[300:] = -math.inf
        return model

    finite = gkd(zoo, tmp_path, teacher=teacher())
    assert math.isfinite(finite.train().training_loss)
    assert all(weight.isfinite().all() for weight in weights(finite.model).values())
    trainer = gkd(zoo, tmp_path, teacher=teacher(), beta=1.0)
    before = weights(trainer.model)
    with pytest.raises(FloatingPointError, match="step 1"):
        trainer.train()
    assert_close(weights(trainer.model), before, rtol=0, atol=0)


def test_beta_near_an_end_warns(tmp_path):
    with pytest.warns(UserWarning, match="100 times smaller"):
        GKDConfig(str(tmp_path), **tiny.QUIET, beta=0.99)


@pytest.mark.parametrize(
    ("kwargs", "dtype"),
    [
        ({}, torch.float32),
        ({"dtype": torch.bfloat16}, torch.bfloat16),
        ({"torch_dtype": "float16", "dtype": None}, torch.half),
    ],
)
def test_teacher_named_in_the_config_loads_in_its_own_dtype(zoo, tmp_path, kwargs, dtype):
    trainer = gkd(
        zoo, tmp_path, teacher=None, teacher_model_name_or_path=str(zoo / "teacher"), teacher_model_init_kwargs=kwargs
    )
    assert math.isfinite(trainer.train().training_loss)
    assert trainer.teacher_model.dtype == dtype and trainer.model.dtype == torch.float32


def test_the_teacher_follows_the_students_attention_unless_told_otherwise(zoo, tmp_path, caplog):
    def teachers_attention(student, teacher=None, name="teacher"):
        options = {"model_init_kwargs": {"attn_implementation": student}}
        options["teacher_model_init_kwargs"] = {"attn_implementation": teacher}
        return gkd(zoo, tmp_path, teacher=name, padding_free=False, **options).teacher_model.config._attn_implementation

    assert (teachers_attention("eager"), teachers_attention("eager", "sdpa")) == ("eager", "sdpa")
    tiny.model("bloom").save_pretrained(tmp_path / "bloom")
    assert teachers_attention("sdpa", name=str(tmp_path / "bloom")) == "eager"
    assert "cannot use the student's `sdpa`" in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="lora"),
        pytest.param({"modules_to_save": ["lm_head"]}, id="saved head"),
        pytest.param({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, id="saved embeddings"),
        pytest.param({"target_modules": ["q_proj", "lm_head"]}, id="lora on the head"),
        pytest.param({"target_modules": ["q_proj", "embed_tokens"]}, id="lora on the embeddings"),
        pytest.param({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, id="tied lora"),
        pytest.param({"trainable_token_indices": [2]}, id="one token"),
        pytest.param({"use_dora": True}, id="dora"),
    ],
)
@pytest.mark.parametrize("base", ["student", "tied"])
def test_ready_peft_model_trains_and_loads_with_plain_peft(zoo, tmp_path, base, options):
    student = get_peft_model(AutoModelForCausalLM.from_pretrained(zoo / base), tiny.lora(**options))
    trainer = gkd(zoo, tmp_path, student, lmbda=0.5, max_steps=3, save_merged_model=True)
    batch = trainer.data_collator(list(chats(3)))
    expected = reference.causal_loss(student, trainer.teacher_model, batch)
    assert_close(trainer.compute_loss(student, batch), expected.float())
    trainer.train()
    logits = student(batch["input_ids"]).logits
    before = {name: weight.clone() for name, weight in student.state_dict().items()}
    trainer.save_model()
    assert_close(student.state_dict(), before, rtol=0, atol=0)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    for model in (student, AutoPeftModelForCausalLM.from_pretrained(tmp_path), merged):
        assert_close(model(batch["input_ids"]).logits, logits, rtol=1e-4, atol=1e-4)


def test_qlora_with_a_quantized_teacher(zoo, tmp_path):
    pytest.importorskip("bitsandbytes")
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    extra = {"peft_config": tiny.lora(), "quantization_config": quantization}
    teacher_kwargs = {"quantization_config": {"load_in_4bit": True}}
    trainer = gkd(zoo, tmp_path, trainer=extra, lmbda=0.5, max_steps=3, teacher_model_init_kwargs=teacher_kwargs)
    before = weights(trainer.model)
    trainer.train()
    assert trainer.model.is_loaded_in_4bit and trainer.teacher_model.is_loaded_in_4bit
    assert all(not torch.equal(before[name], weight) for name, weight in weights(trainer.model).items())


def test_the_students_own_base_is_not_loaded_twice(zoo, tmp_path):
    borrowed, copied = (
        gkd(zoo, tmp_path, teacher=teacher, trainer={"peft_config": tiny.lora()}, lmbda=0.5, seq_kd=True, max_steps=3)
        for teacher in ("student", AutoModelForCausalLM.from_pretrained(zoo / "student"))
    )
    borrowed.train(), copied.train()
    assert not list(borrowed.teacher_model.parameters())
    assert_close(weights(borrowed.model), weights(copied.model))
    ids = torch.tensor([[5, 6, 7]])
    assert_close(borrowed.teacher_model(ids).logits, copied.teacher_model(ids).logits)


def test_offloaded_teacher_gives_the_same_update(zoo, tmp_path):
    trainers = [gkd(zoo, tmp_path, teacher_offload=flag, seq_kd=True) for flag in (False, True)]
    for trainer in trainers:
        trainer.train()
    assert_close(*(weights(trainer.model) for trainer in trainers))


def test_metrics_and_callbacks(zoo, tmp_path):
    def metrics(found):
        assert found.predictions.shape == found.label_ids.shape
        return {"rows": len(found.label_ids)}

    class GoOnPolicy(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            trainer.lmbda = 1.0

    extra = {"compute_metrics": metrics, "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1)}
    extra |= {"callbacks": [GoOnPolicy()], "eval_dataset": {"a": chats(5), "b": chats(3)}}
    trainer = gkd(zoo, tmp_path, trainer=extra, max_steps=2, per_device_eval_batch_size=2)
    found = trainer.evaluate()
    assert (found["eval_a_rows"], found["eval_b_rows"], len(trainer.predict(chats(7)).predictions)) == (5, 3, 7)
    expected = reference.causal_loss(trainer.model, trainer.teacher_model, trainer.data_collator(list(chats(5))))
    assert found["eval_a_loss"] == pytest.approx(expected.item(), rel=1e-5)
    trainer.eval_dataset = trainer.eval_dataset["a"]
    completions = LogCompletionsCallback(trainer, GenerationConfig(max_new_tokens=2), num_prompts=3, freq=2)
    trainer.add_callback(completions)
    trainer.train()
    assert logged(trainer, "share/student") == [0, 1]
    assert [row[0] for row in completions.table] == ["2"] * 3


def test_overridden_trl_methods_are_used(zoo, tmp_path):
    class Custom(GKDTrainer):
        @staticmethod
        def generalized_jsd_loss(student_logits, **kwargs):
            return student_logits.sum() * 0 + 7

        @staticmethod
        def generate_on_policy_outputs(model, inputs, generation_config):
            generation_config.max_new_tokens = 1
            return GKDTrainer.generate_on_policy_outputs(model, inputs, generation_config)

    trainer = gkd(zoo, tmp_path, kind=Custom, lmbda=1.0)
    assert trainer.train().training_loss == 7 and logged(trainer, "completion_length") == [1]


def test_trls_own_config_is_accepted(zoo, tmp_path):
    args = trl_gkd.GKDConfig(str(tmp_path), **tiny.SGD, lmbda=0.0)
    trainer = GKDTrainer(str(zoo / "student"), str(zoo / "teacher"), args, train_dataset=chats(8))
    assert trainer.train().training_loss == gkd(zoo, tmp_path, padding_free=False).train().training_loss
    assert isinstance(trainer, trl.SFTTrainer)


def test_prompt_and_new_tokens_stay_inside_the_positions(zoo, tmp_path):
    data = Dataset.from_list([{"messages": chat("the red cat " * n, "dog " * n)} for n in (1, 5, 40, 90)])
    trainer = gkd(zoo, tmp_path, "gpt2", data=data, lmbda=0.5, max_new_tokens=128, max_steps=4)
    assert math.isfinite(trainer.train().training_loss) and set(logged(trainer, "share/student")) == {0, 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"teacher": None}, "no teacher"),
        ({"teacher": "t5_teacher"}, "encoder-decoder"),
        ({"student": "t5"}, "Seq2SeqGKDTrainer"),
        ({"data": Dataset.from_list([{"prompt": "cat"}]), "lmbda": 0.5}, "row 0.*lmbda=1.*seq_kd"),
        ({"distill_weight": 0.0, "ce_weight": 1.0, "lmbda": 0.5}, "lmbda=0"),
        ({"hidden_weight": 1.0, "hidden_layer_map": {0: 9}}, "hidden_layer_map"),
        ({"max_length": 32, "max_prompt_length": 32}, "max_prompt_length"),
        ({"teacher_model_init_kwargs": {"dtype": "bf16"}}, "bfloat16"),
        (
            {"teacher_sharding": "shard", "teacher_model_init_kwargs": {"quantization_config": {"load_in_4bit": True}}},
            "replicate",
        ),
        ({"loss_on": "all"}, "last_turn"),
        ({"packing": True}, "padding_free"),
    ],
)
def test_refused_before_any_weights_load(zoo, tmp_path, monkeypatch, options, message):
    monkeypatch.setattr("gkd_plus.trainers.gkd.load_student", None)
    with pytest.raises(ValueError, match=message):
        gkd(zoo, tmp_path, **options)


def test_a_cross_entropy_that_no_row_gets_is_named(zoo, tmp_path, caplog):
    tiny.gkd(zoo, tmp_path, lmbda=1.0, ce_weight=0.5)
    assert "`ce_weight` has no effect" in caplog.text


def test_an_awq_teacher_is_not_sharded(zoo, tmp_path):
    teacher = tiny.config(quantization_config={"quant_method": "awq"})
    for part in (teacher, tiny.tokenizer()):
        part.save_pretrained(tmp_path / "awq")
    with pytest.raises(ValueError, match="quantized teacher can be sharded or offloaded only"):
        tiny.gkd(zoo, tmp_path / "out", teacher=str(tmp_path / "awq"), teacher_sharding="shard")
