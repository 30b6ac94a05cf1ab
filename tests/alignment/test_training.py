import json
import math

import pytest
import torch
from datasets import Dataset
from tokenizers import Tokenizer, models
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast
from trl.chat_template_utils import qwen3_chat_template

from gkd_plus import GKDConfig, GKDTrainer
from gkd_plus.cli.main import run
from gkd_plus.losses import single_pass
from tests import tiny, watch
from tests.server import serving
from tests.tiny import chat, logged, trained

ROWS = [
    {"messages": chat("cat", "dog runs 🙂")},
    {"messages": chat("a tree", "green  12", "near", "red cat sleeps")},
    {"prompt": "the river", "completion": " sings"},
    {"text": "a bird sings over the house"},
]


def aligned(zoo, folder, teacher="other_family", **options):
    return tiny.gkd(zoo, folder, teacher=teacher, **{"align_tokenizers": True} | options)


@pytest.fixture(scope="module")
def shuffled(zoo, tmp_path_factory):
    """The same teacher, with other numbers for its tokens."""
    folder, tokenizer = tmp_path_factory.mktemp("shuffled"), tiny.tokenizer()
    new = torch.cat([torch.arange(5), 5 + torch.randperm(len(tokenizer) - 5)])
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    description["model"]["vocab"] = {name: new[i].item() for name, i in description["model"]["vocab"].items()}
    core = Tokenizer.from_str(json.dumps(description))
    PreTrainedTokenizerFast(tokenizer_object=core, chat_template=tiny.CHATML, eos_token="<|im_end|>").save_pretrained(
        folder
    )
    model = AutoModelForCausalLM.from_pretrained(zoo / "teacher")
    for layer in (model.get_input_embeddings(), model.lm_head):
        layer.weight.data[new] = layer.weight.data[: len(new)].clone()
    model.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    "options",
    [
        {"data": ROWS, "ce_weight": 0.3, "distill_temperature": 2.0},
        {"lmbda": 1.0, "beta": 1.0},
        {"seq_kd": True, "temperature": 0.0, "teacher_system_prompt": "a cat"},
    ],
)
def test_with_the_same_tokens_it_is_ordinary_kd(zoo, tmp_path, shuffled, options):
    expected = trained(tiny.gkd(zoo, tmp_path, **options))
    for teacher in ("teacher", shuffled):
        assert_close(trained(aligned(zoo, tmp_path, teacher, **options)), expected, atol=1e-5, rtol=1e-4)


def teachers_texts(trainer, rows):
    aligner = trainer.distillation_step.teacher.rows
    return [aligner.prompt.encoder.tokenizer.decode(aligner(row).row.input_ids) for row in rows]


@pytest.mark.parametrize(("student", "teacher"), [("student", "other_family"), ("other_family", "student")])
def test_each_model_sees_its_own_template_and_end_of_turn(zoo, tmp_path, student, teacher):
    trainer = aligned(zoo, tmp_path, teacher, student=student, data=ROWS)
    tokenizer, rows = AutoTokenizer.from_pretrained(zoo / teacher), trainer.row_reader()(list(trainer.train_dataset))
    expected = [tokenizer.apply_chat_template(row["messages"], tokenize=False) for row in ROWS[:2]]
    expected += [tokenizer.decode([*tokenizer.encode(x), 2]) for x in ("the river sings", ROWS[3]["text"])]
    if student == "other_family":  # After its BOS, this student writes all of a plain text, with a space in front.
        expected[3] = f"<s> {expected[3]}"
    assert teachers_texts(trainer, rows) == expected
    sample = rows[1].completed(rows[0].last_answer[: rows[0].last_answer.index(2) + 1], "student")
    resampled = tokenizer.apply_chat_template(chat("a tree", "green  12", "near", "dog runs 🙂"), tokenize=False)
    assert teachers_texts(trainer, [sample]) == [resampled.rstrip()]
    trainer.train()
    assert logged(trainer, "aligned_share") == [1.0]


@pytest.mark.parametrize("lmbda", [0.0, 1.0])
def test_batches_servers_and_routing_leave_the_update_alone(zoo, tmp_path, lmbda):
    options = {"lmbda": lmbda, "temperature": 0.0, "teacher_system_prompt": "sings"}
    options["data"] = [dict(row, teacher_id="far") for row in tiny.chats(4)]
    expected = trained(aligned(zoo, tmp_path, **options))
    one_by_one = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
    assert_close(trained(aligned(zoo, tmp_path, **options | one_by_one)), expected, atol=1e-5, rtol=1e-4)
    with serving(zoo / "other_family", "pooling") as server:
        teachers = {"far": str(zoo / "other_family"), "near": str(zoo / "teacher")}
        routed = aligned(zoo, tmp_path, teachers, teacher_model_server_url={"far": server.url}, **options)
        assert_close(trained(routed), expected, atol=1e-5, rtol=1e-4)
    assert logged(routed, "teachers/far/aligned_share")[0] > 0.3


def test_the_teacher_writes_in_its_own_tokens_and_the_student_gets_the_text(zoo, tmp_path):
    trainer = aligned(zoo, tmp_path, seq_kd=True, temperature=0.0, eval_generate=True)
    teacher, tokenizer = trainer.distillation_step.teacher, AutoTokenizer.from_pretrained(zoo / "other_family")
    (row,) = trainer.row_reader()([trainer.train_dataset[0]])
    prompt = tokenizer.apply_chat_template(row.columns["messages"][:1], add_generation_prompt=True, return_tensors="pt")
    unused = list(range(len(tokenizer), tiny.VOCAB + 64))
    written = trainer.teacher_model.generate(**prompt, max_new_tokens=6, suppress_tokens=unused)[0]
    text = teacher.rows.aligner.sides[1].text(written[prompt["input_ids"].shape[1] :].tolist()).removeprefix(b" ")
    (ids,) = teacher.completions([row], trainer.distillation_parts.sampling, 0)
    assert ids == tiny.tokenizer().encode(text.decode(errors="replace"))[:6]
    assert math.isfinite(trainer.evaluate(tiny.chats(3))["eval_sample_divergence"])


def test_logits_never_exceed_a_block_and_nothing_is_read(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr(single_pass, "_CPU_BLOCK_BYTES", 20 * 8 * tiny.VOCAB)
    trainer = aligned(
        zoo, tmp_path, data=[{"messages": chat("a", "red river " * 30)}] * 4, trainer={"peft_config": tiny.lora()}
    )
    step, rows = trainer.distillation_step, trainer.row_reader()(list(trainer.train_dataset))
    step.loss(trainer.model, rows)
    with watch.Logits(len(tiny.tokenizer())) as logits, watch.ReadsAndCollectives() as reads:
        step.loss(trainer.model, rows).backward()
    assert 0 < logits.most_tokens <= 64  # That is the teacher's head.
    assert sum(len(row.supervised) for row in rows) > 200 and not reads.take()


def test_what_lies_beyond_the_teachers_length_is_counted_and_warned_of(zoo, tmp_path, caplog):
    rows = [{"messages": chat("a", "red cat " * 20)}]
    trainer = aligned(zoo, tmp_path, "student", student="other_family", data=rows, teacher_max_length=30)
    trainer.train()
    assert 0 < logged(trainer, "aligned_share")[0] < 0.8 and "get a signal from the teacher" in caplog.text


def test_inspect_shows_both_tokenizations(zoo, tmp_path, capsys):
    Dataset.from_list(ROWS[:2]).to_json(tmp_path / "rows.jsonl")
    recipe = {"model_name_or_path": zoo / "student", "teacher_model_name_or_path": zoo / "other_family"}
    flags = [f"--{key}={value}" for key, value in (recipe | {"dataset_name": tmp_path / "rows.jsonl"}).items()]
    run(["inspect", *flags, "--align_tokenizers"])
    shown = " ".join(capsys.readouterr().out.split())
    for part in ("shared tokens", "[INST] cat [/INST] dog", "'<|im_end|>' '</s>' '\\n' (no signal)", "100.0% of the"):
        assert part in shown


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"align_tokenizers": False}, "different tokenizers.*`align_tokenizers: true`"),
        ({"hidden_weight": 1.0}, "`hidden_weight` needs"),
        ({"teacher_cache_dir": "cache"}, "cannot read a teacher cache"),
        ({"teacher": None, "teacher_model_kind": "live"}, "`align_tokenizers` has no effect without another model"),
        ({"teacher": "t5"}, "needs a causal teacher"),
        ({"data": [{"input_ids": [5, 6, 7]}]}, "row 0.*token ids"),
        ({"trainer": {"formatting_func": str}}, "`formatting_func` hides"),
    ],
)
def test_refusals(zoo, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        aligned(zoo, tmp_path, **options)


def test_a_top_k_server_and_other_kinds_of_tokenizer_are_refused(zoo, tmp_path):
    with serving(zoo / "other_family", "vllm") as server, pytest.raises(ValueError, match="only its top k"):
        aligned(zoo, tmp_path, teacher_model_server_url=server.url)
    tiny.model().save_pretrained(tmp_path / "words")
    core = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1, "[SEP]": 2}))
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="[SEP]").save_pretrained(tmp_path / "words")
    with pytest.raises(ValueError, match="tokenizer of the teacher .*words is WordPiece"):
        aligned(zoo, tmp_path, str(tmp_path / "words"))


def test_golds_options_point_here(zoo, tmp_path):
    from trl.experimental.gold import GOLDConfig

    for attempt in (
        lambda: GKDConfig(str(tmp_path), use_uld_loss=True),
        lambda: GKDTrainer(
            str(zoo / "student"), args=GOLDConfig(str(tmp_path), **tiny.QUIET, uld_skip_student_eos=False)
        ),
        lambda: run(["gkd", "--teacher_tokenizer_name_or_path=x"]),
    ):
        with pytest.raises((TypeError, ValueError), match="GOLDTrainer.*`align_tokenizers: true`"):
            attempt()


@pytest.mark.parametrize("thinks", [True, False])
def test_a_teacher_that_reasons_sees_what_its_template_would_write(zoo, tmp_path, thinks):
    tiny.model().save_pretrained(tmp_path / "qwen")
    (tokenizer := tiny.tokenizer(tiny.WORDS[:5], qwen3_chat_template)).save_pretrained(tmp_path / "qwen")
    talks = [chat("a", "cat"), chat("a", "dog", "red", "cat"), chat("a", "<think>\nred\n</think>\n\ncat")][: 2 + thinks]
    options = {"data": [{"messages": each} for each in talks], "chat_template_kwargs": {"enable_thinking": thinks}}
    trainer = aligned(zoo, tmp_path, str(tmp_path / "qwen"), **options)
    rows = trainer.row_reader()(list(trainer.train_dataset))
    expected = [tokenizer.apply_chat_template(each, tokenize=False) for each in talks]
    assert teachers_texts(trainer, rows) == expected
    samples = [row.completed(row.last_answer, "student") for row in rows]
    assert teachers_texts(trainer, samples) == [text.rstrip() for text in expected]
