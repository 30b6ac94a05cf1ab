import json
import shutil
import subprocess
import sys
import threading
import time
from email.utils import formatdate
from itertools import count
from pathlib import Path

import httpx2
import pytest
from transformers import AutoModelForCausalLM

from gkd_plus.answering.journal import Journal
from gkd_plus.cli.main import run
from tests import tiny
from tests.data.test_masks import with_template
from tests.server import serving

QUESTIONS = [question for question, _ in tiny.pairs(6)] + ["cat", "cat"]


@pytest.fixture
def server(zoo):
    with serving(zoo / "wide_teacher", "vllm", real=True) as server:
        yield server


@pytest.fixture
def command(zoo, tmp_path):
    rows = [{"question": question, "answer": "dog", "level": i} for i, question in enumerate(QUESTIONS)]
    (tmp_path / "asked.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    usual = {"teacher": zoo / "wide_teacher", "data": tmp_path / "asked.jsonl", "output": tmp_path / "out.jsonl"}

    def make(unfinished=True, **options):
        flags = [f"--{key}={value}" for key, value in (usual | {"max_new_tokens": 5} | options).items()]
        return ["generate", *flags, *["--keep_unfinished"] * unfinished]

    return make


def written(tmp_path):
    return [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().split("\n")[:-1]]


@pytest.mark.parametrize("served", [False, True])
def test_it_writes_the_teachers_answers_as_rows_that_train(zoo, tmp_path, command, server, served):
    run(command(temperature=0, system_prompt="the river", **{"server_url": server.url} if served else {}))
    model, tokenizer = AutoModelForCausalLM.from_pretrained(zoo / "wide_teacher"), tiny.tokenizer()
    expected = []
    for level, question in enumerate(QUESTIONS):
        turns = [{"role": "system", "content": "the river"}, *tiny.chat(question)]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        ids = model.generate(prompt, max_new_tokens=5)[0, prompt.shape[1] :]
        answer = tokenizer.decode(ids, skip_special_tokens=True).strip()
        expected.append({"messages": tiny.chat(question, answer), "reference": "dog", "level": level})
    # A real server holds back the bytes of a character that is cut short at the end.
    found, expected = (json.dumps(rows).replace("\\ufffd", "") for rows in (written(tmp_path), expected))
    assert found == expected
    assert tiny.gkd(zoo, tmp_path / "run", data=written(tmp_path)).train().training_loss > 0


def test_a_metric_keeps_the_good_samples_and_nothing_is_asked_twice(tmp_path, command, server, capsys):
    (tmp_path / "mine.py").write_text("def even(completions, level):\n    return [1 - each % 2 for each in level]\n")
    run(command(server_url=server.url, num_generations=2))
    first = written(tmp_path)
    assert len({json.dumps(row["messages"]) for row in first}) == len(server.requests) == 16
    run(command(server_url=server.url, num_generations=3, metric=f"{tmp_path / 'mine.py'}:even"))
    assert len(server.requests) == 24 and "12 were left out for a score below 1" in capsys.readouterr().out
    assert [row for i, row in enumerate(written(tmp_path)) if i % 3 < 2] == [r for r in first if r["level"] % 2 == 0]
    run(command(unfinished=False, server_url=server.url))
    assert "were left out as unfinished" in capsys.readouterr().out and len(server.requests) == 24


def test_a_killed_run_loses_no_answer_and_pays_for_none_twice(tmp_path, command, server):
    calls, reached, killed = count(), threading.Barrier(3), threading.Event()

    def hang_after_five(body):
        if next(calls) >= 5:
            reached.wait(120), killed.wait(120)
            return "drop"

    server.fault, words = hang_after_five, command(server_url=server.url, concurrency=2)
    process = subprocess.Popen([sys.executable, "-m", "gkd_plus", *words])
    try:
        reached.wait(240)  # Both of its requests hang, so it has stored the five answers before them.
        with pytest.raises(ValueError, match="Another `gkd-plus generate`"):
            run(words)
    finally:
        process.kill(), process.wait(), killed.set()
    with (tmp_path / "out.jsonl.journal").open("a") as file:
        file.write('{"key": "cut sho')
    server.fault, server.requests[:] = lambda body: None, []
    run(words)
    assert len(server.requests) == 3 and [row["level"] for row in written(tmp_path)] == list(range(8))


def test_a_refused_row_is_named_and_a_server_that_stays_away_loses_nothing(tmp_path, command, server):
    calls = count()
    server.fault = lambda body: 503 if next(calls) >= 3 else None
    with pytest.raises(ConnectionError, match="Run this again to go on"):
        run(command(server_url=server.url, timeout=3, concurrency=1))
    server.fault, server.requests[:] = lambda body: 400 if body["messages"][0]["content"] == QUESTIONS[4] else None, []
    with pytest.raises(ValueError, match="1 got no answer.*asked.jsonl, line 5"):
        run(command(server_url=server.url))
    assert len(server.requests) == 5 and len(written(tmp_path)) == 7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_new_tokens": 6}, "max_new_tokens was 5"),
        ({"temperature": 0, "num_generations": 2}, "are the same"),
        ({"metric": "nothing:here"}, "Cannot load"),
        ({"request_options": "top_p=1"}, "JSON object"),
        ({"output": "asked.jsonl"}, "would overwrite"),
        ({"output": "mine.jsonl"}, "did not write it"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_asked(tmp_path, command, server, options, message, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.jsonl").write_text("mine")
    run(command(server_url=server.url))
    with pytest.raises(ValueError, match=message):
        run(command(server_url=server.url, **options))
    assert len(server.requests) == 8


def test_the_stored_format_opens(tmp_path):
    path = Path(shutil.copy(Path(__file__).parents[1] / "stored/answers_v1.jsonl.journal", tmp_path))
    header, *entries = map(json.loads, path.read_text().splitlines())
    journal = Journal(path, header["settings"])
    assert [journal.answer(each["key"]).message for each in entries] == [each["message"] for each in entries] != []


def test_a_plain_prompt_is_asked_with_its_system_column(tmp_path, command, server):
    (tmp_path / "asked.jsonl").write_text('{"prompt": "red cat", "system": "sings", "history": "old"}\n')
    run(command(server_url=server.url))
    assert server.requests[0]["messages"] == [{"role": "system", "content": "sings"}, *tiny.chat("red cat")]
    assert written(tmp_path)[0]["history"] == "old" and "system" not in written(tmp_path)[0]


def test_only_an_answer_that_ended_by_itself_is_kept_and_a_failed_row_is_named(tmp_path, command, monkeypatch):
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}, {"type": "text", "text": "dog"}]
    replies = {
        name: {"choices": [{"message": {"content": "do"}, "finish_reason": name}]}
        for name in ("length", "model_length", "error", "abort")
    }
    replies |= {
        "flagged": {"error": {"message": "No."}},
        "parts": {"choices": [{"message": {"content": parts}, "finish_reason": "stop"}]},
    }

    def answer(transport, request):
        asked = json.loads(request.content)["messages"][-1]["content"]
        return httpx2.Response(200 if asked in replies else 403, json=replies.get(asked, {}))

    monkeypatch.setattr(httpx2.HTTPTransport, "handle_request", answer)
    (tmp_path / "asked.jsonl").write_text("\n".join(json.dumps({"question": each}) for each in ("forbidden", *replies)))
    with pytest.raises(ValueError, match="4 got no answer"):
        run(command(unfinished=False, server_url="http://127.0.0.1:1"))
    assert [row["messages"][-1] for row in written(tmp_path)] == [
        {"role": "assistant", "content": "dog", "reasoning_content": "hm"}
    ]


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill"])
def test_a_local_teachers_reasoning_is_parsed(tmp_path, command, monkeypatch, name):
    tokenizer = with_template(name)
    tokenizer.save_pretrained(tmp_path / name), tiny.model(vocab_size=len(tokenizer)).save_pretrained(tmp_path / name)
    ids = [*tokenizer.encode("<think>\n" * (name == "qwen3") + "river\n</think>\n\ndog"), tokenizer.pad_token_id]
    monkeypatch.setattr("gkd_plus.answering.writers.sample", lambda model, prompts, *_, **__: [ids] * len(prompts))
    run(command(teacher=tmp_path / name))
    assert written(tmp_path)[0]["messages"][-1] == {"role": "assistant", "content": "dog", "reasoning_content": "river"}


def test_an_endpoints_own_ways_are_followed(tmp_path, command, monkeypatch, capsys):
    bodies, pauses = [], []

    def answer(transport, request):
        bodies.append(body := json.loads(request.content))
        if len(bodies) < 3:
            return httpx2.Response(429, headers={"Retry-After": ["7.5", formatdate(time.time() + 60)][len(bodies) - 1]})
        if unknown := [name for name in ("max_tokens", "seed") if name in body]:
            return httpx2.Response(400, json={"error": {"message": f"Unsupported parameter: '{unknown[0]}'"}})
        arguments = "{a" if body["messages"][-1]["content"] == "cat" else "{}"
        turn = {"tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
        return httpx2.Response(200, json={"choices": [{"message": turn, "finish_reason": "tool_calls"}]})

    monkeypatch.setattr(httpx2.HTTPTransport, "handle_request", answer)
    monkeypatch.setattr("gkd_plus.servers.client.Client._sleep", lambda self, seconds: pauses.append(seconds))
    run(command(server_url="http://127.0.0.1:1", concurrency=1))
    assert pauses == [7.5, pytest.approx(60, abs=5)] and bodies[-1]["max_completion_tokens"] == 5
    assert len(written(tmp_path)) == 6 and "2 were left out, since a tool call" in capsys.readouterr().out


def test_a_local_teacher_writes_the_same_after_a_kill(tmp_path, command):
    run(command(concurrency=4))
    whole, journal = written(tmp_path), tmp_path / "out.jsonl.journal"
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:3]))
    run(command(concurrency=4))
    assert written(tmp_path) == whole


def test_a_key_that_is_always_forbidden_stops_the_run(tmp_path, command, monkeypatch):
    asked = []
    monkeypatch.setattr(httpx2.HTTPTransport, "handle_request", lambda *_: asked.append(1) or httpx2.Response(403))
    with pytest.raises(ConnectionError, match="403"):
        run(command(server_url="http://127.0.0.1:1", concurrency=1, num_generations=20))
    assert len(asked) == 16
