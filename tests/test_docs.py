"""Runs the manual's snippets in a folder where the hub's names lead to tiny models and data."""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from datasets import Dataset

from gkd_plus import AlignmentCollator
from gkd_plus.cli.main import run
from tests import tiny
from tests.ranks.launch import ROOT
from tests.shipping.conftest import has_llama_cpp, save_with_sentencepiece

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
TUTORIAL, GENERATED = ROOT / "docs/start/tutorial.md", ("options.md", "combinations.md", "commands.md", "api.md")
MODELS = {
    "Qwen/Qwen2.5-0.5B-Instruct": "student",
    "Qwen/Qwen2.5-1.5B-Instruct": "teacher",
    "Qwen/Qwen2.5-32B-Instruct": "tied_teacher",
    "meta-llama/Llama-3.1-8B-Instruct": "other_family",
    "HuggingFaceTB/SmolLM2-135M": "student",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "teacher",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "tied_teacher",
    "google/flan-t5-small": "t5_deep",
    "sentence-transformers/all-MiniLM-L6-v2": "bert_teacher",
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.M | re.S)


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language) and page != TUTORIAL]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture
def workplace(zoo, tmp_path, monkeypatch):
    for name, folder in MODELS.items():
        if folder == "t5_deep":
            shutil.copytree(zoo / "t5", tmp_path / name)
            tiny.model("t5", layers=8).save_pretrained(tmp_path / name)
        else:
            shutil.copytree(zoo / folder, tmp_path / name)
    tiny.save_head(tmp_path / "distilbert/distilbert-base-uncased-finetuned-sst-2-english", labels=["bad", "good"])
    Dataset.from_dict({"text": [" ".join(pair) for pair in tiny.pairs(40)]}).to_csv(tmp_path / "data/sentences.csv")
    shutil.copytree(ROOT / "recipes", tmp_path / "recipes")
    tiny.chats(8).to_parquet(tmp_path / "trl-lib/Capybara/train.parquet")
    for name in ("train", "test"):
        path = tmp_path / f"recipes/data/sums_{name}.jsonl"
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:16]))
    for seed, split in enumerate(("train", "test")):
        rows = Dataset.from_list([{"context": f"{q} {a}", "question": q, "answer": a} for q, a in tiny.pairs(16, seed)])
        rows.to_json(tmp_path / f"data/{split}.jsonl")
    monkeypatch.chdir(tmp_path)


@pages_with("python")
def test_python_snippets_run(page, workplace):
    for block in blocks(page, "python"):
        exec(re.sub(r'(Config\("[^"]*")', r"\1, max_steps=1", block.replace(", max_steps=100", "")), {})
        saved = re.search(r'Config\("([^"]*)".*save_model\(\)', block, re.S)
        assert saved is None or any(Path(saved[1]).glob("*.safetensors"))


def own_command(line):
    """The arguments of `gkd-plus` that a line comes down to on one process. None for other programs."""
    words = shlex.split(line, comments=True)
    if words[:2] != ["accelerate", "launch"]:
        return words[1:] if words[:1] == ["gkd-plus"] else None
    assert all((ROOT / word).is_file() for word in words if word.startswith(("accelerate_configs/", "recipes/")))
    at = next(i for i, word in enumerate(words) if word == "gkd_plus" or word.endswith(".py"))
    return words[at + 1 :] if words[at] == "gkd_plus" else [Path(words[at]).stem, *words[at + 1 :]]


@pages_with("sh")
def test_commands_run(page, workplace):
    if page.name == "export.md":
        use_models_that_can_be_exported()
    run_commands("".join(blocks(page, "sh")))


def test_the_tutorial_runs_in_its_own_order(workplace, capsys):
    use_models_that_can_be_exported()
    for language, block in re.findall(r"^```(sh|python)\n(.*?)^```$", TUTORIAL.read_text(), re.M | re.S):
        run_commands(block) if language == "sh" else exec(block.replace(", 400)", ", 60)"), {})
    assert Path("runs/recipe/report.html").exists() and Path("sums-int8/model.safetensors").exists()


def use_models_that_can_be_exported():
    """They are wider, and have a tokenizer that llama.cpp knows."""
    for size in ("135M", "360M"):
        shutil.rmtree(f"HuggingFaceTB/SmolLM2-{size}-Instruct")
        save_with_sentencepiece(f"HuggingFaceTB/SmolLM2-{size}-Instruct")


def run_commands(text):
    for line in text.replace("\\\n", "").splitlines():
        if line.startswith("python "):
            assert (ROOT / line.split()[1]).is_file()
        elif line.startswith("make "):
            assert f"\n{line.split()[1]}:" in (ROOT / "Makefile").read_text()
        elif "--format gguf" in line.partition("#")[0] and not has_llama_cpp():
            continue
        elif (words := own_command(line.replace("90M", "120K"))) and words != ["check"]:  # That has a test of its own.
            trains = words[0] not in ("shrink", "export", "report", "init", "copy", "generate")
            samples = trains and words[0] not in ("embedding", "classifier", "sft") and "long_rows" not in line
            length = "max_completion_length" if words[0] == "distillation" else "max_new_tokens"
            whole_rows = ["--sequence_parallel_size=1"] * ("long_rows" in line)  # `tests/ranks` has the ranks for it.
            run(words + ["--max_steps=1"] * trains + [f"--{length}=4"] * samples + whole_rows)


@pages_with("yaml")
def test_yaml_snippets_pass_inspection(page, workplace, capsys):
    Path("own.py").write_text("\n".join(blocks(ROOT / "docs/guides/extending.md", "python")[:-1]))
    for block in blocks(page, "yaml"):
        if "id: math" in block:
            rows = [
                json.loads(line) | {"teacher_id": "math"} for line in Path("data/train.jsonl").read_text().splitlines()
            ]
            Dataset.from_list(rows).to_json("data/routed.jsonl")
            block += "dataset_name: data/routed.jsonl\n"
        Path("snippet.yaml").write_text(
            block + ("" if re.search(r"\bdatasets:|\bdataset_name:", block) else "dataset_name: data/train.jsonl\n")
        )
        student, teacher = list(MODELS)[:2]
        names = [f"--model_name_or_path={student}", f"--teacher_model_name_or_path={teacher}"]
        run(["inspect", "--config", "snippet.yaml", *names[: 1 if "teachers:" in block else 2]])
        assert "0 rows dropped" in capsys.readouterr().out


def test_data_formats_read_as_described():
    collator = AlignmentCollator(tiny.tokenizer())
    same, *answered, unanswered = (
        collator([json.loads(line) for line in block.splitlines()])["labels"]
        for block in blocks(ROOT / "docs/guides/data.md", "jsonl")
    )
    assert (same == same[0]).all() and (unanswered == -100).all()
    assert all((labels != -100).any(1).all() for labels in (same, *answered))


def test_the_reference_pages_are_current():
    writer = runpy.run_path(str(ROOT / "docs/write_reference.py"))
    for path, text in writer["files"]().items():
        assert path.read_text() == text, "Run python docs/write_reference.py"


def test_the_manual_stays_short():
    written = [page.read_text().partition("<!-- The sweep")[0] for page in PAGES if page.name not in GENERATED]
    assert sum(len(text.split()) for text in written) < 24_000


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], anchor
