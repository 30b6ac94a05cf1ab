"""Teachers on a server. The tests that take `served` also run against a real vLLM, if the environment names one."""

import json
import threading
from contextlib import ExitStack
from itertools import chain, count, repeat

import pytest
import torch
from torch.testing import assert_close
from transformers import TrainerCallback

from gkd_plus.cli.main import run
from gkd_plus.losses.divergences import DIVERGENCES
from gkd_plus.models.loading.head_only import read_head
from gkd_plus.servers.client import KEY, ServerError
from tests import tiny
from tests.ranks.launch import ROOT
from tests.server import serving
from tests.tiny import VOCAB, logged, weights

KINDS = ["pooling", "vllm", "sglang"]


@pytest.fixture
def served(zoo, tmp_path):
    """A server, and a maker of trainers that use it. The top k is the whole vocabulary unless it is given."""
    with ExitStack() as stack:

        def make(kind, **engine):
            server = stack.enter_context(serving(zoo / "wide_teacher", kind, real=not engine, **engine))

            def trainer(folder="out", **options):
                usual = {"teacher": "wide_teacher", "teacher_model_server_url": server.url, "max_length": 128}
                usual |= {} if kind == "pooling" else {"loss_top_k": VOCAB + 64}
                return tiny.gkd(zoo, tmp_path / folder, **usual | options)

            return server, trainer

        yield make


def trained(trainer):
    trainer.train()
    return {"loss": torch.tensor(logged(trainer, "loss")), **weights(trainer.model)}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("on_policy", [False, True])
def test_it_trains_as_a_local_teacher_does(zoo, tmp_path, served, kind, on_policy):
    options = {"lmbda": float(on_policy), "temperature": 0.0, "max_steps": 2, "gradient_accumulation_steps": 2}
    options |= {"learning_rate": 0.1, "ce_weight": 0.3, "trainer": {"peft_config": tiny.lora()} if on_policy else {}}
    trainer = served(kind)[1](**options)
    found, expected = trained(trainer), trained(tiny.gkd(zoo, tmp_path, teacher="wide_teacher", **options))
    assert_close(found, expected, rtol=1e-3, atol=1e-4)
    assert trainer.teacher_model is None and logged(trainer, "teacher_bytes_per_token")[0] > 64 * 4


@pytest.mark.parametrize("divergence", DIVERGENCES)
def test_the_exact_teacher_gives_every_divergence_at_any_temperature(zoo, tmp_path, served, divergence):
    options, rows = {"divergence": divergence, "distill_temperature": 2.0}, tiny.chats(5)
    expected = tiny.gkd(zoo, tmp_path, teacher="wide_teacher", **options).evaluate(rows)["eval_loss"]
    assert served("pooling")[1](**options).evaluate(rows)["eval_loss"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_the_top_k_logs_its_mass_and_writes_the_teachers_samples(zoo, tmp_path, served, kind):
    options = {"seq_kd": True, "temperature": 0.0}
    trainer = served(kind)[1](loss_top_k=3, **options)
    local = tiny.gkd(zoo, tmp_path, teacher="wide_teacher", **options)
    rows, sampling = trainer.row_reader()(list(trainer.train_dataset)), trainer.distillation_parts.sampling
    found, expected = (each.distillation_step.teacher.completions(rows, sampling, 0) for each in (trainer, local))
    pairs = list(zip(found, expected, strict=True))  # A sample ends before an id that the student lacks.
    assert all(ours == theirs[: len(ours)] for ours, theirs in pairs) and any(ours == theirs for ours, theirs in pairs)
    batch = local.data_collator(list(tiny.chats(4)))
    top = local.teacher_model(batch["input_ids"]).logits[:, :-1].softmax(-1).topk(3).values.sum(-1)
    mass = trainer.evaluate(tiny.chats(4))["eval_teacher_top_k_mass"]
    assert mass == pytest.approx(top[batch["labels"][:, 1:] != -100].mean().item(), rel=1e-3)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gemma2", {"final_logit_softcapping": 3.0}),
        ("granite", {"logits_scaling": 4.0}),
        ("cohere", {}),
        ("phi", {}),
        ("qwen3_moe", {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}),
        ("gpt2", {}),
    ],
)
def test_the_head_is_read_alone(tmp_path, kind, options):
    model, ids = tiny.model(kind, **options), torch.tensor([[5, 6, 7]])
    if model.lm_head.bias is not None:
        model.lm_head.bias.data.normal_()
    model.save_pretrained(tmp_path, max_shard_size="1KB")
    files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {file for name, file in files.items() if any(part in name for part in ("lm_head", "embed_tokens", "wte"))}
    for file in set(files.values()) - needed:
        (tmp_path / file).unlink()
    head = read_head(str(tmp_path), {}, model.config, torch.float32, torch.device("cpu"))
    logits = head.squash(torch.nn.functional.linear(model.base_model(ids)[0], head.weight, head.bias))
    assert_close(logits, model(ids).logits)


def test_a_cache_fills_from_the_exact_teacher(zoo, tmp_path, served):
    tiny.chats(8).to_json(tmp_path / "rows.jsonl")
    recipe = {"model_name_or_path": zoo / "student", "teacher_model_name_or_path": zoo / "wide_teacher", "lmbda": 0}
    recipe |= {"dataset_name": tmp_path / "rows.jsonl", "teacher_cache_dir": tmp_path / "cache", "max_length": 128}
    flags = [f"--{key}={value}" for key, value in recipe.items()]
    with pytest.raises(ValueError, match="serve it for its hidden states"):
        run(["cache", *flags, f"--teacher_model_server_url={served('vllm')[0].url}"])
    server, trainer = served("pooling")
    run(["cache", *flags, f"--teacher_model_server_url={server.url}/v1/"])
    server.fault = lambda body: 400
    expected = trained(tiny.gkd(zoo, tmp_path, teacher="wide_teacher"))
    assert_close(trained(trainer(teacher_cache_dir=str(tmp_path / "cache"))), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_passing_faults_change_nothing(served, kind):
    server, trainer = served(kind)
    expected, second = trained(trainer(max_steps=2)), trainer(max_steps=2)
    faults = chain([429, 500, "drop", "cut", 503, "drop"], repeat(None))
    server.fault, server.requests[:] = lambda body: next(faults), []
    assert_close(trained(second), expected, rtol=1e-4, atol=1e-5)
    assert len(server.requests) == 8 + 6


class Breaks(TrainerCallback):
    def __init__(self, server, fault):
        self.server, self.fault = server, fault

    def on_step_end(self, args, state, control, **kwargs):
        calls = count()
        if state.global_step == 2:  # One wrong reply stops the run. A server that is away must stay so.
            self.server.fault = lambda body: self.fault if next(calls) == 5 or self.fault in (503, "drop") else None


FAULTS = [
    pytest.param(kind, fault, "cannot be used", marks=[pytest.mark.slow] * (i != j))
    for i, kind in enumerate(KINDS)
    for j, fault in enumerate(("short", "nan", "garbage"))
]
FAULTS += [("pooling", 503, "with 503: Try later"), ("vllm", "drop", "has not answered"), ("vllm", 400, "with 400")]


@pytest.mark.parametrize(("kind", "fault", "message"), FAULTS)
def test_a_lasting_fault_stops_the_run_with_a_checkpoint_that_resumes(served, kind, fault, message):
    server, trainer = served(kind)
    options = {"max_steps": 4, "gradient_accumulation_steps": 2, "optim": "adamw_torch", "learning_rate": 0.01}
    options |= {"disable_dropout": False, "model_init_kwargs": {"attention_dropout": 0.2}, "adam_epsilon": 1e-3}
    options |= {} if kind == "pooling" else {"loss_top_k": 8}
    patience = 3 if fault in (503, "drop") else 60
    stopped = trainer(trainer={"callbacks": [Breaks(server, fault)]}, teacher_server_timeout=patience, **options)
    with pytest.raises(ServerError, match=f"{message}.*saved in .*checkpoint-2"):
        stopped.train()
    server.fault = lambda body: None
    resumed = trainer(**options)
    resumed.train(resume_from_checkpoint=True)
    whole = trainer("whole", **options)
    whole.train()
    assert_close(weights(resumed.model), weights(whole.model), rtol=1e-4, atol=1e-5)


def test_a_fault_in_evaluation_is_an_error(served):
    server, trainer = served("pooling")
    trainer, server.fault = trainer(), lambda body: "nan"
    with pytest.raises(ServerError, match="not finite"):
        trainer.evaluate(tiny.chats(3))


def test_a_steps_requests_go_out_together_and_the_student_does_not_wait_for_them(served):
    server, trainer = served("pooling")
    trainer = trainer(gradient_accumulation_steps=2, teacher_server_timeout=60)
    trainer.evaluate(tiny.chats(1))  # The student's head is checked at its first use.
    meeting, met = threading.Barrier(8 + 1, timeout=40), []  # Every row of the step, and the student's last layer.

    def meet(*args):
        if not met:
            met.append(meeting.wait())

    server.fault = lambda body: (meeting.wait(), None)[1]
    trainer.model.model.norm.register_forward_hook(meet)
    trainer.train()
    assert met and not meeting.broken


@pytest.mark.parametrize(
    ("kind", "engine", "options", "message"),
    [
        ("pooling", {}, {"teacher": "tied_teacher"}, "not the teacher .*tied_teacher"),
        ("pooling", {"context": 100}, {}, "up to 100 tokens, and this run's may have 128"),
        ("vllm", {"context": 100}, {"max_length": 100}, "up to 99 tokens"),
        ("vllm", {}, {"loss_top_k": 0}, "asks for the whole vocabulary"),
        ("vllm", {"most_logprobs": 20}, {"loss_top_k": 64}, "--max-logprobs 64"),
        ("sglang", {}, {"distill_temperature": 2.0}, "applies no temperature"),
        ("pooling", {}, {"loss_top_k": 8}, "`loss_top_k` has no effect"),
        ("pooling", {}, {"seq_kd": True}, "`seq_kd` needs `completions`"),
        ("pooling", {}, {"hidden_weight": 1.0}, "`hidden_weight` needs `states`"),
        ("pooling", {}, {"teacher_sharding": "shard"}, "without a second model in the job"),
        ("pooling", {}, {"teacher": None}, "needs its checkpoint's name"),
        ("vllm", {}, {"teacher_model_server_url": None}, "`loss_top_k` has no effect"),
        ("vllm", {}, {"teacher_model_server_url": "localhost:8000"}, "must start with http"),
        ("vllm", {}, {"teacher_model_server_url": "http://me:secret@localhost"}, "^(?!.*secret).*cannot hold a key"),
    ],
)
def test_what_cannot_work_is_refused_before_training(served, kind, engine, options, message):
    with pytest.raises((ValueError, ServerError), match=message):
        served(kind, **engine)[1](**options)


def test_inspect_refuses_other_token_ids_and_a_server_that_is_away(zoo, tmp_path, served, capsys):
    tiny.chats(4).to_json(tmp_path / "rows.jsonl")
    server, _ = served("sglang")
    flags = [f"--model_name_or_path={zoo / 'student'}", f"--teacher_model_name_or_path={zoo / 'wide_teacher'}"]
    flags += [f"--dataset_name={tmp_path / 'rows.jsonl'}", f"--teacher_model_server_url={server.url}"]
    run(["inspect", *flags])
    assert "which gives its top 20" in capsys.readouterr().out
    server.engine.tokenizer = tiny.tokenizer(tiny.WORDS[::-1][:9])
    with pytest.raises(ServerError, match="reads token ids differently"):
        run(["inspect", *flags])
    server.shutdown(), server.server_close()
    with pytest.raises(ServerError, match="has not answered /v1/models"):
        run(["inspect", *flags, "--teacher_server_timeout=0.3"])


def test_the_key_is_sent_and_never_stored_or_shown(tmp_path, served, monkeypatch, caplog):
    server, trainer = served("pooling")
    server.key = "right-secret"
    monkeypatch.setenv(KEY, "wrong-secret")
    with pytest.raises(ServerError, match=KEY) as refusal:
        trainer()
    monkeypatch.setenv(KEY, "right-secret\n")
    with caplog.at_level("DEBUG"):
        trainer = trainer(save_strategy="steps", save_steps=1)
        trainer.train(), trainer.save_model(), trainer.save_state()
    assert "secret" not in caplog.text + str(refusal.value)
    assert not any(b"right-secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_the_shipped_recipe_trains(zoo, tmp_path, served):
    tiny.chats(4).to_json(tmp_path / "rows.jsonl")
    recipe = {"config": ROOT / "recipes/gkd_served.yaml", "teacher_model_server_url": served("pooling")[0].url}
    recipe |= {"model_name_or_path": zoo / "student", "teacher_model_name_or_path": zoo / "wide_teacher"}
    recipe |= {"dataset_name": tmp_path / "rows.jsonl", "output_dir": tmp_path / "out", "max_new_tokens": 4}
    run(["gkd", *(f"--{key}={value}" for key, value in recipe.items()), "--bf16=false", "--dtype=float32"])
    assert (tmp_path / "out/adapter_model.safetensors").is_file()


def test_after_a_failure_the_queued_requests_are_not_sent(served, monkeypatch):
    monkeypatch.setattr("gkd_plus.teachers.served._AT_ONCE", 1)
    server, trainer = served("pooling")
    trainer, release = trainer(gradient_accumulation_steps=2, teacher_server_timeout=3), threading.Event()
    server.fault, server.requests[:] = lambda body: release.wait(60) and "drop", []
    with pytest.raises(ServerError, match="has not answered.*Nothing had been trained"):
        trainer.train()
    release.set()
    assert len(server.requests) < 8


def test_sequence_kd_asks_for_no_scores(served):
    server, trainer = served("vllm")
    trainer = trainer(seq_kd=True, distill_weight=0.0, ce_weight=1.0)
    server.requests.clear()
    trainer.train()
    assert [("prompt_logprobs" in body) for body in server.requests] == [False] * 4


def test_a_server_that_comes_back_with_another_model_stops_the_run(zoo, tmp_path, monkeypatch):
    with serving(zoo / "teacher", "sglang") as server:
        trainer = tiny.gkd(zoo, tmp_path, teacher_model_server_url=server.url, loss_top_k=4)
        faults = iter([503])
        server.fault = lambda body: next(faults, None)
        monkeypatch.setattr("tests.server.Engine.models", lambda self, body: {"data": [{"id": "another"}]})
        with pytest.raises(ConnectionError, match=r"serves \['another'\].*Nothing had been trained"):
            trainer.train()


def test_sglang_is_asked_for_the_adapter_and_only_from_the_first_target(zoo, tmp_path, monkeypatch):
    card = {"id": "teacher", "parent": "base", "owned_by": "sglang", "max_model_len": 100}
    monkeypatch.setattr("tests.server.Engine.models", lambda self, body: {"data": [card]})
    with serving(zoo / "teacher", "sglang") as server:
        trainer, asked = tiny.gkd(zoo, tmp_path, data=tiny.chats(1), teacher_model_server_url=server.url), []
        server.fault = asked.append
        trainer.train()
    assert [(each["lora_path"], each["logprob_start_len"]) for each in asked] == [
        ("teacher", len(trainer.train_dataset[0]["prompt_ids"]) - 1)
    ]
    assert trainer.distillation_parts.sampling.max_length == 94


def test_a_server_that_gives_one_number_logs_no_agreement(zoo, tmp_path):
    with serving(zoo / "teacher", "vllm") as server:
        options = {
            "teacher_model_server_url": server.url,
            "distillation_mode": "sampled_token",
            "lmbda": 1.0,
            "beta": 1.0,
            "temperature": 1.0,
        }
        metrics = tiny.gkd(zoo, tmp_path, **options).evaluate(tiny.chats(2))
    assert "eval_divergence" in metrics and "eval_top1_agreement" not in metrics


def test_states_that_lack_the_final_norm_are_refused(zoo, tmp_path, served, monkeypatch):
    monkeypatch.setattr("gkd_plus.servers.handshake._WITHOUT_FINAL_NORM", ("llama",))
    with pytest.raises(ServerError, match="without their final norm"):
        served("pooling")[1]()
