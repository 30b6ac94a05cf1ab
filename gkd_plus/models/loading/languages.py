"""How an encoder-decoder's answer begins, and the two languages of a translation model."""

import copy

from transformers import GenerationConfig, PreTrainedModel

from .compatibility import ModelInfo


def start_token(model: ModelInfo | PreTrainedModel) -> int:
    """The one that `generate` starts the decoder from."""
    own: GenerationConfig = model.generation_config
    bos = None if model.config.model_type in ("mbart", "plbart") else own.bos_token_id  # Theirs is a language.
    found = own.decoder_start_token_id, getattr(model.config, "decoder_start_token_id", None), bos
    if (start := next((each for each in found if each is not None), None)) is None:
        raise ValueError(
            f"The {model.config.model_type} model does not say which token its decoder starts from. Save a "
            "`decoder_start_token_id` in its config."
        )
    return int(start)


def apply_languages(student: ModelInfo, source: str | None, target: str | None) -> None:
    """The student gets copies of its tokenizer and its settings, so that a caller's own stay as they are."""
    if hasattr(student.tokenizer, "tgt_lang"):
        _set_codes(student, source, target)
    elif codes := getattr(student.tokenizer, "supported_language_codes", None):  # A Marian model of many languages.
        if target and f">>{target}<<" not in codes:
            raise ValueError(f"`target_language` is {target!r}. Choose one of: {', '.join(x[2:-2] for x in codes)}.")
        student.source_prefix = f">>{target}<< " if target else ""
    elif source or target:
        own = [getattr(student.tokenizer, name, None) for name in ("source_lang", "target_lang")]
        if any(given and given not in str(its).split("+") for given, its in zip((source, target), own, strict=True)):
            knows = f"translates {own[0]} into {own[1]}" if all(own) else "has no codes for languages"
            raise ValueError(f"The student {knows}. Leave out `source_language` and `target_language`.")
    start_token(student)


def _set_codes(student: ModelInfo, source: str | None, target: str | None) -> None:
    """For NLLB, M2M100 and mBART, whose tokenizers add a token for each language."""
    tokenizer = student.tokenizer = copy.deepcopy(student.tokenizer)
    codes = list(getattr(tokenizer, "lang_code_to_id", None) or tokenizer.all_special_tokens)
    forced = student.generation_config.forced_bos_token_id
    ids = getattr(tokenizer, "lang_code_to_id", None) or tokenizer.get_vocab()
    target = target or next((code for code in codes if ids.get(code) == forced), tokenizer.tgt_lang)
    for name, code in {"source_language": source or tokenizer.src_lang, "target_language": target}.items():
        if code not in codes:
            alike = [each for each in codes if each[:2] == str(code)[:2].lower()] or codes[-3:]
            raise ValueError(f"`{name}` is {code!r}. Give one of the student's codes, such as {', '.join(alike[:5])}.")
    tokenizer.src_lang, tokenizer.tgt_lang = source or tokenizer.src_lang, target
    tokenizer.init_kwargs |= {"src_lang": tokenizer.src_lang, "tgt_lang": target}  # These are saved.
    student.generation_config = copy.deepcopy(student.generation_config)
    if tokenizer(text_target="")["input_ids"][0] == ids[target]:
        student.generation_config.forced_bos_token_id = ids[target]
    elif start_token(student) != ids[target]:
        raise ValueError(f"The decoder must start from {target}. Save {ids[target]} as its `decoder_start_token_id`.")
