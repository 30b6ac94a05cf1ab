import json
import shutil

import pytest
from datasets import Dataset
from torch.testing import assert_close

from gkd_plus.cli.main import run
from gkd_plus.teachers.cache import format as cache_format
from gkd_plus.teachers.cache import writer as cache_writer
from tests import tiny
from tests.tiny import gkd, logged, weights


@pytest.fixture
def command(zoo, tmp_path, monkeypatch):
    """Runs a `gkd-plus` command on a recipe whose teacher is a copy that a test may change."""
    monkeypatch.setattr(cache_writer, "SHARD_ROWS", 3)
    Dataset.from_list([{"question": q, "answer": a} for q, a in tiny.pairs(8)]).to_json(tmp_path / "rows.jsonl")

    def call(*words, student="student", teacher="teacher", **options):
        if not (tmp_path / teacher).exists():
            shutil.copytree(zoo / teacher, tmp_path / teacher)
        recipe = tiny.SGD | {"model_name_or_path": zoo / student, "teacher_model_name_or_path": tmp_path / teacher}
        recipe |= {
            "teacher_cache_dir": tmp_path / "cache",
            "dataset_name": tmp_path / "rows.jsonl",
            "output_dir": tmp_path / "out",
        }
        recipe |= {} if "sft" in words else {"lmbda": 0, "max_new_tokens": 6}
        (tmp_path / "recipe.yaml").write_text(json.dumps(recipe | options, default=str))
        run([*words, "--config", str(tmp_path / "recipe.yaml")])

    return call


@pytest.mark.parametrize("options", [{}, {"seq_kd": True, "temperature": 0.0}])
def test_cached_training_equals_live_training_without_the_teacher(zoo, tmp_path, command, capsys, options):
    command("cache", **options)
    assert "bytes per token" in capsys.readouterr().out
    shutil.rmtree(tmp_path / "teacher")
    live = gkd(zoo, tmp_path, max_steps=3, **options)
    cached = gkd(
        zoo,
        tmp_path,
        teacher=str(tmp_path / "teacher"),
        teacher_cache_dir=str(tmp_path / "cache"),
        max_steps=3,
        **options,
    )
    live.train(), cached.train()
    assert cached.teacher_model is None
    assert_close((weights(cached.model), logged(cached, "loss")), (weights(live.model), logged(live, "loss")))


@pytest.mark.parametrize(
    ("job", "options"),
    [("sft", {"packing": True, "max_length": 64}), ("seq2seq", {"student": "bart", "teacher": "bart_teacher"})],
)
def test_other_jobs_use_the_cache(tmp_path, command, job, options):
    command("cache", "--job", job, **options)
    losses = []
    for folder in (tmp_path / "cache", None):
        command(job, **options, teacher_cache_dir=folder)
        losses.append(json.loads((tmp_path / "out/trainer_state.json").read_text())["log_history"][0]["divergence"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_a_killed_run_is_refused_and_then_resumed(tmp_path, command, monkeypatch):
    real, written = cache_format.save_file, []

    def dying(tensors, path, metadata):
        written.append(path.name)
        if len(written) == 3:  # The head, one shard, and half of the next.
            path.write_bytes(b"half")
            raise KeyboardInterrupt
        real(tensors, path, metadata)

    monkeypatch.setattr(cache_format, "save_file", dying)
    with pytest.raises(KeyboardInterrupt):
        command("cache")
    with pytest.raises(ValueError, match="unfinished"):
        command("gkd")
    command("cache")
    assert written.count(written[1]) == 1 and written.count(written[2]) == 2
    command("gkd")


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-1] + bytes([data[-1] ^ 1])])
def test_a_damaged_file_is_named_and_repaired(tmp_path, command, damage):
    command("cache")
    shard = next((tmp_path / "cache").glob("rows-*"))
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(ValueError, match=f"{shard.name} is missing or damaged"):
        command("gkd")
    command("cache")
    command("gkd")


def test_a_stale_cache_is_refused_by_name(tmp_path, command):
    command("cache")
    for options, message in [
        ({"max_length": 20}, r"stale: it lacks row \d of the train set"),
        ({"seq_kd": True}, "stale.*temperature"),
        ({"teacher_model_init_kwargs": {"dtype": "bfloat16"}}, "stale.*dtype"),
        ({"lmbda": 0.5}, "lmbda=0"),
        ({"teacher_cache_dir": tmp_path / "none"}, "no teacher cache"),
    ]:
        with pytest.raises(ValueError, match=message):
            command("gkd", **options)
    tiny.model(seed=5, width=32, layers=4, vocab_size=tiny.VOCAB + 128).save_pretrained(tmp_path / "teacher")
    for name in ("gkd", "cache"):
        with pytest.raises(ValueError, match="stale.*weights"):
            command(name)
    (tmp_path / "cache/manifest.json").write_text('{"format_version": 2}')
    with pytest.raises(ValueError, match="format 2"):
        command("gkd")
