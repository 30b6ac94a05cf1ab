import json

import pytest
import sacrebleu
import torch
from datasets import Dataset
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, WhisperConfig

from gkd_plus import Seq2SeqGKDConfig, Seq2SeqGKDTrainer
from gkd_plus.cli.main import run
from gkd_plus.generation.sampling import sample
from tests import architectures, tiny, translators

each_family = pytest.mark.parametrize("kind", translators.LANGUAGES)
ROWS = translators.rows(4)


def build(model, folder, teacher=None, tokenizer=None, rows=ROWS, **options):
    args = Seq2SeqGKDConfig(str(folder / "out"), **tiny.SGD | {"lmbda": 0.0, "max_new_tokens": 5} | options)
    return Seq2SeqGKDTrainer(model, args, None, Dataset.from_list(rows), None, tokenizer, teacher_model=teacher)


def languages(kind):
    return dict(zip(("source_language", "target_language"), translators.LANGUAGES[kind], strict=True))


def drawn(trainer, model):
    prompts = [list(ids) for ids in trainer.train_dataset["prompt_ids"]]
    return prompts, sample(model, prompts, trainer.distillation_parts.sampling, 0)


@each_family
def test_the_languages_reach_the_loss_the_beams_and_the_saved_student(tmp_path, kind):
    name, (source, target) = translators.save(kind, tmp_path / "model"), translators.LANGUAGES[kind]
    own, plain = AutoTokenizer.from_pretrained(name), AutoModelForSeq2SeqLM.from_pretrained(name)
    trainer = build(name, tmp_path, tokenizer=own, generation_kwargs={"num_beams": 3}, **languages(kind))
    assert getattr(own, "tgt_lang", None) is None
    words = AutoTokenizer.from_pretrained(name, **{} if kind == "marian" else {"src_lang": source, "tgt_lang": target})
    sources = [">>xyz<< " * (kind == "marian") + row["prompt"] for row in ROWS]
    batch = words(sources, text_target=[row["completion"] for row in ROWS], padding=True, return_tensors="pt")
    labels = batch.pop("labels")
    first = None if kind == "marian" else words.convert_tokens_to_ids(target)
    wanted = plain.generate(**batch, num_beams=3, max_new_tokens=5, forced_bos_token_id=first)[:, 1:].tolist()
    assert drawn(trainer, trainer.model)[1] == list(map(trainer.distillation_parts.sampling.until_stop, wanted))
    loss = plain(**batch, labels=labels.masked_fill(labels == 1, -100)).loss
    assert trainer.train().training_loss == pytest.approx(loss.item(), rel=1e-5)
    trainer.save_model()
    assert AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "out").generation_config.forced_bos_token_id == first
    assert AutoTokenizer.from_pretrained(tmp_path / "out")(sources[0]).input_ids == words(sources[0]).input_ids


@each_family
def test_an_unknown_or_missing_language_is_refused(tmp_path, kind):
    name = translators.save(kind, tmp_path / "model")
    for target in ("de", *([] if kind == "marian" else [None])):
        with pytest.raises(ValueError, match=f"target_language.*{translators.LANGUAGES[kind][1]}|None"):
            build(name, tmp_path, target_language=target)


def test_models_without_languages_and_speech_models_are_refused(zoo, tmp_path):
    with pytest.raises(ValueError, match="no codes for languages"):
        build(str(zoo / "t5"), tmp_path, target_language="de")
    WhisperConfig().save_pretrained(tmp_path / "whisper")
    with pytest.raises(ValueError, match="whisper is a speech model"):
        build(str(tmp_path / "whisper"), tmp_path)


def compare_with_its_own(name, folder):
    model, words = architectures.build(name), tiny.tokenizer(template=None, wrap="$A <|im_end|>")
    if model.config.model_type in (
        "t5",
        "longt5",
        "switch_transformers",
        "mbart",
        "plbart",
        "fsmt",
    ):  # As checkpoints do.
        model.config.decoder_start_token_id = model.generation_config.decoder_start_token_id = 2
    model.generation_config.update(forced_eos_token_id=None, eos_token_id=2)
    rows = [{"prompt": q, "completion": a} for q, a in tiny.pairs(4)]
    trainer = build(model, folder, None, words, rows, temperature=0.0, eval_generate=True, learning_rate=0.0)
    start = trainer.distillation_step.layout.start_id
    for prompt, ids in zip(*drawn(trainer, model), strict=True):
        wanted = model.eval().generate(input_ids=torch.tensor([prompt]), max_new_tokens=5, num_beams=1)[0].tolist()
        assert [start, *ids] == wanted
    total = count = 0
    for row in rows:
        batch = words([row["prompt"]], text_target=[row["completion"]], return_tensors="pt")
        if model.config.model_type == "fsmt":  # It does not shift the labels by itself.
            batch["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(batch["labels"])
        outputs = model(**batch)
        is_plain = model.config.model_type != "prophetnet"  # Its own loss adds streams that `generate` never reads.
        loss = outputs.loss if is_plain else torch.nn.functional.cross_entropy(outputs.logits[0], batch["labels"][0])
        total += loss.item() * batch["labels"].numel()
        count += batch["labels"].numel()
    assert trainer.train().training_loss == pytest.approx(total / count, rel=1e-4)


@pytest.mark.slow
def test_every_text_encoder_decoder_has_its_own_loss_and_samples_or_is_refused_by_name(tmp_path):
    verdicts = {}
    for name in (name for name in architectures.EVERY if "Seq2Seq" in name):
        kind = name.partition("/")[2]
        try:
            architectures.build(name)
        except Exception:
            continue
        try:
            verdicts[kind] = compare_with_its_own(name, tmp_path / kind)
        except Exception as error:
            is_refused = isinstance(error, ValueError) and kind in str(error)
            verdicts[kind] = "refused" if is_refused else f"{type(error).__name__}: {error}"[:200]
    print(verdicts)
    assert not {kind: verdict for kind, verdict in verdicts.items() if verdict not in (None, "refused")}
    assert list(verdicts.values()).count(None) >= 18


@pytest.mark.slow
@each_family
def test_a_smaller_student_learns_to_translate_from_the_teachers_beams(tmp_path, kind, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = translators.rows(3000)
    Dataset.from_list(rows).to_json("rows.jsonl")
    usual = [f"--{name}={code}" for name, code in languages(kind).items()]
    usual += "--dataset_name=rows.jsonl --test_split_size=100 --per_device_train_batch_size=32".split()
    usual += "--learning_rate=3e-3 --warmup_steps=20 --max_new_tokens=10 --report_to=none".split()
    first = translators.save(kind, tmp_path / "random", layers=3)
    run(["seq2seq", f"--model_name_or_path={first}", "--output_dir=teacher", "--max_steps=600", *usual])
    run(["shrink", "teacher", "small", "--layers=1"])
    usual += ["--model_name_or_path=small", "--teacher_model_name_or_path=teacher", "--output_dir=student"]
    usual += ["--eval_metrics", "bleu", "chrf", "--seq_kd=true", "--lmbda=0", '--generation_kwargs={"num_beams": 2}']
    run(["seq2seq", "--max_steps=300", *usual])
    run(["eval", *usual])
    scores = json.loads((tmp_path / "student/eval.json").read_text())
    print(kind, {role: (scores[role]["bleu"], scores[role]["chrf"]) for role in ("base", "student", "teacher")})
    assert scores["student"]["bleu"] > max(70, scores["base"]["bleu"] + 30)


def test_bleu_and_chrf_are_of_the_whole_set():
    from gkd_plus.evaluation.samples import means
    from gkd_plus.metrics.text import COMPARISONS

    answers, references = (
        ["ka lo mi nu pe", "su ti", "ka ro mi nu pe ti"],
        ["ka lo mi nu pe", "ro su ti", "ka lo mi nu pe ti"],
    )
    rows = [
        {"completion": x, "reference": y, "scores": {name: COMPARISONS[name](x, y) for name in ("bleu", "chrf")}}
        for x, y in zip(answers, references, strict=True)
    ]
    wanted = {
        "bleu": sacrebleu.corpus_bleu(answers, [references]),
        "chrf": sacrebleu.corpus_chrf(answers, [references]),
    }
    assert means(rows, []) == pytest.approx({name: found.score for name, found in wanted.items()})
    assert COMPARISONS["bleu"]("我喜欢红色的猫", "我喜欢红色的狗") > 50
