"""Against each model's own processor, `generate` and whole logits, one row at a time."""

import json

import numpy as np
import pytest
import torch
import trl
from datasets import Dataset
from PIL import Image
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

import gkd_plus
from gkd_plus.cli.main import run
from tests import reference, seeing, tiny
from tests.server import serving
from tests.tiny import logged, trained

ROWS = seeing.rows()


def asked(folder, row):
    """The row's prompt, as the model's own processor encodes it."""
    parts = [
        *({"type": "image", "image": x} for x in row["images"]),
        {"type": "text", "text": row["messages"][0]["content"]},
    ]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return dict(
        AutoProcessor.from_pretrained(folder).apply_chat_template([{"role": "user", "content": parts}], **options)
    )


def logits_for(model, prompt, answer):
    inputs, ids = dict(prompt), torch.tensor([answer])
    tails = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    for key in [key for key in inputs if key in tails or key.endswith("token_type_ids")]:
        inputs[key] = torch.cat([inputs[key], tails.get(key, torch.zeros_like(ids))], 1)
    return model(**inputs).logits[0, -len(answer) - 1 : -1]


def written(model, prompt):
    banned = [model.config.image_token_id, getattr(model.config, "video_token_id", model.config.image_token_id)]
    ids = model.generate(**prompt, max_new_tokens=6, suppress_tokens=banned, eos_token_id=2, do_sample=False)
    return ids[0, prompt["input_ids"].shape[1] :].tolist()


def plain_step(zoo, kind, source):
    folders = zoo / kind, zoo / f"{kind}_teacher"
    models, values, lengths = [AutoModelForImageTextToText.from_pretrained(each) for each in folders], [], []
    for row in ROWS:
        prompts = [asked(folder, row) for folder in folders]
        answer = tiny.tokenizer().encode(f"{row['messages'][1]['content']}<|im_end|>\n")
        answer = answer if source is None else written(models[source], prompts[source])
        student, teacher = (logits_for(*pair, answer) for pair in zip(models, prompts, strict=True))
        values.append(reference.divergences(student, teacher.detach()))
        lengths.append([prompt["input_ids"].shape[1] for prompt in prompts])
    assert any(ours != theirs for ours, theirs in lengths)
    torch.cat(values).mean().backward()
    return {name: p.detach() - (0 if p.grad is None else 0.5 * p.grad) for name, p in models[0].named_parameters()}


@pytest.mark.parametrize("kind", seeing.KINDS)
@pytest.mark.parametrize(("source", "options"), [(None, {}), (0, {"lmbda": 1.0}), (1, {"seq_kd": True})])
def test_a_step_is_the_plain_one_alone_and_batched(zoo, tmp_path, kind, source, options):
    expected = plain_step(zoo, kind, source)
    alone = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "generation_batch_size": 1}
    for split in ({}, alone):
        trainer = tiny.gkd(zoo, tmp_path, kind, f"{kind}_teacher", ROWS, temperature=0.0, **options | split)
        assert_close(trained(trainer), expected, atol=3e-5, rtol=1e-3)


@pytest.mark.parametrize("kind", seeing.KINDS)
def test_generate_and_shared_prompts_see_the_images_too(zoo, tmp_path, kind):
    rows = [ROWS[0] | {"images": [seeing.image(seed, (24, 24))]} for seed in (1, 2, 1)] + ROWS[1:3]
    trainer = tiny.gkd(zoo, tmp_path, kind, f"{kind}_teacher", rows, lmbda=1.0, temperature=0.0)
    parts, read = trainer.distillation_parts, trainer.row_reader()(list(trainer.train_dataset))
    expected = [written(trainer.model, asked(zoo / kind, row)) for row in rows]
    assert parts.loaded.writer.completions(read, parts.sampling, 0) == expected and expected[0] != expected[1]
    trainer.generation_config.suppress_tokens = [0]
    assert parts.loaded.writer.completions(read, parts.sampling, 0) == expected


def test_distillation_trainer_gives_trls_weights(zoo, tmp_path):
    seeing.model("idefics3", 1).save_pretrained(tmp_path / "teacher")
    seeing.processor("idefics3", 0).save_pretrained(tmp_path / "teacher")
    data = Dataset.from_list(
        [{"prompt": row["messages"][:1], "image": row["images"][0]} for row in seeing.rows([1] * 4)]
    )
    options = tiny.SGD | {"max_completion_length": 5, "generation_kwargs": {"do_sample": False}}
    ours, theirs = (
        each.DistillationTrainer(
            str(zoo / "idefics3"),
            str(tmp_path / "teacher"),
            each.DistillationConfig(str(tmp_path / "run"), **options),
            data,
        )
        for each in (gkd_plus, trl)
    )
    assert_close(trained(ours), trained(theirs), atol=3e-5, rtol=1e-3)


def test_sft_with_a_teacher_is_gkd_off_policy(zoo, tmp_path):
    args = gkd_plus.SFTConfig(str(tmp_path), **tiny.SGD)
    sft = gkd_plus.SFTTrainer(str(zoo / "gemma3"), args, train_dataset=ROWS, teacher_model=str(zoo / "gemma3_teacher"))
    assert_close(trained(sft), trained(tiny.gkd(zoo, tmp_path, "gemma3", "gemma3_teacher", ROWS, ce_weight=1.0)))


@pytest.mark.parametrize("kind", seeing.KINDS)
def test_lora_spares_the_tower_and_the_export_has_the_processor(zoo, tmp_path, kind):
    def build(**options):
        return tiny.gkd(zoo, tmp_path, kind, f"{kind}_teacher", ROWS, {"peft_config": tiny.lora()}, **options)

    trainer = build(save_merged_model=True, lmbda=0.5, gradient_accumulation_steps=2)
    names = list(trained(trainer))
    assert all("language_model" in name or "text_model" in name for name in names)
    assert len(tiny.weights(build(lora_vision_tower=True).model)) > len(names) > 0
    trainer.save_model()
    for folder in (tmp_path, tmp_path / "merged"):
        assert_close(asked(folder, ROWS[2]), asked(zoo / kind, ROWS[2]))
    merged = AutoModelForImageTextToText.from_pretrained(tmp_path / "merged")
    assert_close(
        merged(**asked(zoo / kind, ROWS[2])).logits,
        trainer.model(**asked(zoo / kind, ROWS[2])).logits,
        atol=1e-4,
        rtol=1e-3,
    )


@pytest.mark.parametrize("served", [False, True])
def test_a_text_teacher_gets_the_caption_in_place_of_the_image(zoo, tmp_path, served):
    rows = [row | {"privileged_context": "a red cat"} for row in ROWS]
    with serving(zoo / "teacher", "pooling") as server:
        options = {"use_privileged_context": True, "teacher_model_server_url": server.url if served else None}
        trainer = tiny.gkd(zoo, tmp_path, "idefics3", "teacher", rows, **options)
        trainer.train()
    student, values = AutoModelForImageTextToText.from_pretrained(zoo / "idefics3"), []
    teacher, words = AutoModelForCausalLM.from_pretrained(zoo / "teacher"), tiny.tokenizer()
    for row in rows:
        question, answer = (turn["content"] for turn in row["messages"])
        prompt = words.apply_chat_template(
            tiny.chat(f"{question}\n\na red cat"), add_generation_prompt=True, return_tensors="pt"
        )
        ids = words.encode(f"{answer}<|im_end|>\n")
        values.append(
            reference.divergences(
                logits_for(student, asked(zoo / "idefics3", row), ids), logits_for(teacher, prompt, ids)
            )
        )
    assert logged(trainer, "loss") == [pytest.approx(torch.cat(values).mean().item(), rel=1e-4)]


def test_a_teacher_of_another_family_sees_the_images_its_own_way(zoo, tmp_path):
    options = {"align_tokenizers": True, "lmbda": 1.0, "num_iterations": 2, "max_steps": 2, "eval_generate": True}
    trainer = tiny.gkd(zoo, tmp_path, "qwen3_vl", "gemma3_teacher", ROWS, **options)
    seen = trainer.distillation_step.teacher.inner.rows(trainer.row_reader()([trainer.train_dataset[2]])[0]).row
    prompt = asked(zoo / "gemma3_teacher", ROWS[2])["input_ids"][0].tolist()
    assert seen.input_ids[: len(prompt)] == prompt and len(seen.images) == 2
    trainer.train()
    assert logged(trainer, "policy_drift")[1] > 0 and trainer.evaluate(ROWS)["eval_sample_divergence"] > 0


def write_rows(folder):
    (folder / "data/pictures").mkdir(parents=True)
    lines = []
    for i, row in enumerate(ROWS):
        names = [f"pictures/{i}-{n}.png" for n in range(len(row["images"]))]
        for name, image in zip(names, row["images"], strict=True):
            image.save(folder / "data" / name)
        lines.append(json.dumps(row | {"images": names}))
    (folder / "data/rows.jsonl").write_text("\n".join(lines))
    return folder / "data/rows.jsonl"


@pytest.mark.parametrize(("job", "extra"), [("gkd", ["--lmbda=0", "--seq_kd", "--temperature=0"]), ("sft", [])])
def test_the_commands(zoo, tmp_path, capsys, job, extra):
    run(["shrink", str(zoo / "idefics3_teacher"), str(tmp_path / "small"), "--layers", "2"])
    recipe = {"model_name_or_path": tmp_path / "small", "teacher_model_name_or_path": zoo / "idefics3_teacher"}
    recipe |= {"dataset_name": write_rows(tmp_path), "max_steps": 1, "logging_steps": 1, "max_new_tokens": 4}
    flags = [*(f"--{key}={x}" for key, x in recipe.items()), *extra, '--processor_kwargs={"do_image_splitting": false}']
    cached, evaluated = f"--teacher_cache_dir={tmp_path}/cache", f"--eval_dataset_name={tmp_path}/data/other.jsonl"
    (tmp_path / "data/other.jsonl").write_text(
        recipe["dataset_name"]
        .read_text()
        .replace('{"', '{"system": "cat", "', 1)
        .replace('\n{"', '\n{"system": "cat", "')
    )
    run(["inspect", "--job", job, *flags])
    shown = capsys.readouterr().out
    assert "4 images in 3 rows" in shown and "image tokens" in shown and "<image>(x4)" in shown
    run(["cache", "--job", job, *flags, cached])
    run([job, *flags, cached, f"--output_dir={tmp_path}/cached"])
    run([job, *flags, evaluated, "--eval_metrics=token_f1", f"--output_dir={tmp_path}/live"])
    states = [json.loads((tmp_path / name / "trainer_state.json").read_text()) for name in ("cached", "live")]
    losses = [next(entry["loss"] for entry in state["log_history"] if "loss" in entry) for state in states]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    run(["report", str(tmp_path / "live")])
    assert (tmp_path / "live/report.html").read_text().partition("<h2>Samples")[2].count(
        '<img src="data:image/jpeg;base64,'
    ) == 4
    seeing.image(77, ROWS[0]["images"][0].size).save(tmp_path / "data/pictures/0-0.png")
    with pytest.raises(ValueError, match="stale.*row 0"):
        run([job, *flags, cached, f"--output_dir={tmp_path}/stale"])


def test_sft_without_a_teacher_reads_a_file_with_images(zoo, tmp_path):
    flags = [f"--model_name_or_path={zoo / 'idefics3'}", f"--dataset_name={write_rows(tmp_path)}", "--max_steps=1"]
    run(["sft", *flags, f"--output_dir={tmp_path}/run"])
    student, losses = AutoModelForImageTextToText.from_pretrained(zoo / "idefics3"), []
    for row in ROWS:
        ids = tiny.tokenizer().encode(f"{row['messages'][1]['content']}<|im_end|>\n")
        losses.append(-logits_for(student, asked(zoo / "idefics3", row), ids).log_softmax(-1)[range(len(ids)), ids])
    state = json.loads((tmp_path / "run/trainer_state.json").read_text())
    assert state["log_history"][-1]["train_loss"] == pytest.approx(torch.cat(losses).mean().item(), rel=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"teacher": "teacher"}, "takes no images.*`use_privileged_context`"),
        ({"use_vllm": True}, "`use_vllm` cannot sample from images"),
        ({"padding_free": True}, "are padded"),
        ({"processor_kwargs": {"sise": 3}}, "no settings \\['sise'\\]"),
        ({"data": tiny.chats(2), "max_image_pixels": 9}, "has no effect without images"),
        (
            {"student": "student", "teacher": "teacher", "data": [{"messages": tiny.chat([{"type": "image"}], [])}]},
            "holds an image",
        ),
    ],
)
def test_refusals(zoo, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        tiny.gkd(zoo, tmp_path, **{"student": "idefics3", "teacher": "idefics3_teacher", "data": ROWS} | options)


@pytest.mark.parametrize("kind", seeing.KINDS)
def test_a_fully_trained_student_resumes_and_keeps_its_own_template(zoo, tmp_path, kind):
    (tmp_path / "own.jinja").write_text("sings" + seeing.processor(kind, 0).chat_template)
    options = {
        "max_steps": 2,
        "save_strategy": "steps",
        "save_steps": 1,
        "chat_template_path": str(tmp_path / "own.jinja"),
    }
    whole, resumed = (tiny.gkd(zoo, tmp_path / name, kind, f"{kind}_teacher", ROWS, **options) for name in "ab")
    expected = trained(whole)
    assert_close(trained(resumed, resume_from_checkpoint=str(tmp_path / "a/checkpoint-1")), expected, rtol=0, atol=0)
    assert AutoProcessor.from_pretrained(tmp_path / "a/checkpoint-1").chat_template.startswith("sings")


def test_a_run_that_was_set_up_for_text_refuses_an_image(zoo, tmp_path):
    with pytest.raises(ValueError, match="row 0.*set up for text"):
        tiny.gkd(zoo, tmp_path, "gemma3", "gemma3_teacher").evaluate(ROWS)
    assert tiny.gkd(zoo, tmp_path, "gemma3", "gemma3_teacher", seeing.rows([0, 0])).evaluate(ROWS)["eval_loss"] > 0


def test_a_student_that_trains_on_text_keeps_its_processor(zoo, tmp_path):
    tiny.gkd(zoo, tmp_path, "idefics3", "idefics3_teacher").save_model()
    saved, own = (AutoProcessor.from_pretrained(folder) for folder in (tmp_path, zoo / "idefics3"))
    assert (saved.image_seq_len, saved.image_processor.to_dict()) == (own.image_seq_len, own.image_processor.to_dict())


def test_an_image_that_was_replaced_is_read_again(zoo, tmp_path):
    flags = ["inspect", f"--model_name_or_path={zoo / 'idefics3'}", f"--dataset_name={write_rows(tmp_path)}"]
    run([*flags, f"--teacher_model_name_or_path={zoo / 'idefics3_teacher'}"])
    Image.fromarray(np.full((8, 8), 4095, np.uint16)).save(tmp_path / "data/pictures/0-0.png")
    with pytest.raises(ValueError, match="line 1.*16-bit values reach only 4,095"):
        run([*flags, f"--teacher_model_name_or_path={zoo / 'idefics3_teacher'}"])
