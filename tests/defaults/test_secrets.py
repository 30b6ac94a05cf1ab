"""No secret is stored, printed or sent where it was not meant to go, and only the student is published."""

import copy
import json
import pickle
import zipfile
from concurrent.futures import Future
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from datasets import Dataset
from transformers import TrainerCallback

import gkd_plus
from gkd_plus.cli.main import run
from gkd_plus.servers.client import KEY
from tests import tiny
from tests.defaults.trainers import NAMES, ROWS, build
from tests.server import serving

TOKEN, PROMPT, ROW = b"hfSecretMark", b"promptmark", b"rowmark"
MARKED = [{name: f"{text} {ROW.decode()}" for name, text in row.items()} for row in ROWS]
LOGIN = {"token": TOKEN.decode()}


def unpacked(path):
    content = path.read_bytes()
    if not zipfile.is_zipfile(BytesIO(content)):
        return content
    with zipfile.ZipFile(path) as archive:
        return b"".join(map(archive.read, archive.namelist()))


def holding(folder, mark):
    return [path.name for path in folder.rglob("*") if path.is_file() and mark in unpacked(path)]


@pytest.fixture
def hub(monkeypatch):
    """What was uploaded, by its path in the repository."""
    sent = {}

    def upload(api, *, folder_path, path_in_repo="", allow_patterns=None, ignore_patterns=None, token=None, **_):
        assert token == TOKEN.decode()
        names = [path.relative_to(folder_path).as_posix() for path in Path(folder_path).rglob("*") if path.is_file()]
        patterns = {"allow_patterns": allow_patterns, "ignore_patterns": ignore_patterns}
        for name in huggingface_hub.utils.filter_repo_objects(names, **patterns):
            sent[Path(path_in_repo, name).as_posix()] = unpacked(Path(folder_path, name))
        done = Future()
        return done.set_result(None) or done

    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr(huggingface_hub.HfApi, "upload_folder", upload)
    monkeypatch.setattr(huggingface_hub.HfApi, "create_repo", lambda *_, **__: SimpleNamespace(repo_id="me/small"))
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda **what: pytest.fail(f"Sent {what}"))
    return sent


class Tracker(TrainerCallback):
    """It reads a config in each of the ways that transformers' own do."""

    def on_train_begin(self, args, state, control, **kwargs):
        forms = args.to_dict(), args.to_sanitized_dict(), args.to_json_string(), str(args), repr(args)
        self.seen = str(forms).encode() + pickle.dumps(copy.deepcopy(args))


@pytest.mark.parametrize("name", NAMES)
def test_a_trainer_publishes_its_student_and_nothing_else(zoo, tmp_path, hub, name, caplog, capsys):
    out, tracker = tmp_path / "out", Tracker()
    options = {"hub_token": TOKEN.decode(), "save_strategy": "steps", "save_steps": 1}
    parts = {"callbacks": [tracker]}
    if name != "Adaptor":
        options |= {"model_init_kwargs": dict(LOGIN), "teacher_model_init_kwargs": None if "alone" in name else LOGIN}
        parts |= {"eval_dataset": Dataset.from_list(MARKED[:2])}
    if name in ("GKD", "Distillation"):
        options |= {"teacher_system_prompt": PROMPT.decode(), "eval_metrics": ["token_f1"], "eval_on_start": True}
        options |= {"num_iterations": 2, "lmbda": 1.0, "save_merged_model": True, "gradient_accumulation_steps": 1}
        parts |= {"peft_config": tiny.lora()}
    build(name, zoo, out, MARKED, parts, **options).train()
    (out / "notes.txt").write_bytes(ROW)
    trainer = build(name, zoo, out, MARKED, parts, **options, push_to_hub=True, hub_strategy="checkpoint")
    trainer.train(), trainer.save_model(), trainer.push_to_hub(tags=["small"])

    assert holding(tmp_path, TOKEN) == [] and TOKEN.decode() not in caplog.text + "".join(capsys.readouterr())
    assert TOKEN not in tracker.seen and PROMPT not in tracker.seen
    assert [path for path, content in hub.items() if ROW in content or PROMPT in content] == []
    assert not any(path.startswith(("earlier", "samples")) or "rollout" in path for path in hub)
    for folder in ("", "last-checkpoint/", *(["merged/"] if "peft_config" in parts else [])):
        assert {f"{folder}model.safetensors", f"{folder}adapter_model.safetensors"} & set(hub)
    cards = [content for path, content in hub.items() if path.endswith("README.md")]
    assert b"- small" in hub["README.md"] and not any(str(zoo.parent).encode() in card for card in cards)


def test_no_command_stores_or_prints_a_token_or_a_key(zoo, tmp_path, monkeypatch, caplog, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(KEY, TOKEN.decode())
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    teacher, login = zoo / "wide_teacher", json.dumps(LOGIN)
    generate = ["generate", f"--teacher={teacher}", "--data=rows.jsonl", "--max_new_tokens=2", "--keep_unfinished"]
    run([*generate, "--output=local.jsonl", f"--teacher_model_init_kwargs={login}"])
    with serving(teacher, "vllm") as server:
        options = json.dumps({"api_key": TOKEN.decode()})
        run([*generate, "--output=served.jsonl", f"--server_url={server.url}", f"--request_options={options}"])
    flags = [f"--model_name_or_path={zoo / 'student'}", f"--teacher_model_name_or_path={teacher}", "--lmbda=0"]
    flags += [f"--{role}model_init_kwargs={login}" for role in ("", "teacher_")] + [f"--hub_token={TOKEN.decode()}"]
    flags += ["--dataset_name=rows.jsonl", "--test_split_size=2", "--output_dir=out", "--teacher_cache_dir=cache"]
    flags += ["--max_steps=1", "--max_new_tokens=2", "--report_to=tensorboard"]
    for command in ("cache", "inspect", "gkd", "eval"):
        run([command, *flags])
    run(["report", "out"])
    assert any(tmp_path.rglob("events.out*")) and holding(tmp_path, TOKEN) == []
    assert TOKEN.decode() not in caplog.text + "".join(capsys.readouterr())


def test_a_stored_config_is_not_used_without_its_secret(zoo, tmp_path):
    args = gkd_plus.GKDConfig(str(tmp_path), **tiny.QUIET, teacher_system_prompt="cat")
    assert copy.copy(args).teacher_system_prompt == copy.deepcopy(args).teacher_system_prompt == "cat"
    with pytest.raises(ValueError, match="stored without the secret in `teacher_system_prompt`"):
        gkd_plus.GKDTrainer(str(zoo / "student"), str(zoo / "teacher"), pickle.loads(pickle.dumps(args)))


def test_a_key_goes_only_to_the_server_that_it_is_for(zoo, tmp_path, monkeypatch):
    monkeypatch.setenv(KEY, "for-one-of-them")
    monkeypatch.setenv(f"{KEY}_B", "for-b")
    teacher = zoo / "wide_teacher"
    with serving(teacher, "pooling") as a, serving(teacher, "pooling") as b:
        urls, names = {"a": a.url, "b": b.url}, dict.fromkeys("ab", str(teacher))
        trainer = tiny.gkd(
            zoo, tmp_path, teacher=names, data=[ROWS[0] | {"teacher_id": "a"}], teacher_model_server_url=urls
        )
    headers = [
        each.server.scorer.client._http.headers.get("Authorization") for each in trainer.distillation_parts.plan.sources
    ]
    assert headers == [None, "Bearer for-b"]
