"""Ollama's Modelfile. Its template is in Go's syntax, so it is put together from what the student's own writes."""

import json
import re
from uuid import uuid4

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from ..models.loading.compatibility import ModelInfo


def _around(tokenizer: PreTrainedTokenizerBase, *roles: str) -> list[str]:
    """The template's own text before, between and after such turns, each as an action of Go's that prints it."""
    mark = f"x{uuid4().hex}x"
    turns = [{"role": role, "content": mark} for role in roles]
    text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    if tokenizer.bos_token and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id:  # The runtime adds it.
        text = text.removeprefix(tokenizer.bos_token)
    if len(pieces := text.split(mark)) != len(roles) + 1:
        raise TemplateError("it does not show each turn once")
    return [f"{{{{ {json.dumps(piece, ensure_ascii=False)} }}}}" for piece in pieces]


def _template(tokenizer: PreTrainedTokenizerBase) -> str:
    if not tokenizer.chat_template:
        return "{{ .Prompt }}"
    opening, to_last_answer = _around(tokenizer, "user")
    _, to_answer, to_question, _ = _around(tokenizer, "user", "assistant", "user")
    try:
        before_system, after_system, _ = _around(tokenizer, "system", "user")
    except TemplateError:  # It has no such role, so a system prompt opens the first question.
        before_system, after_system = opening, '{{ "\\n\\n" }}'
    parts = ["{{ if .System }}", before_system, "{{ .System }}", after_system, "{{ else }}", opening, "{{ end }}"]
    parts += ["{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"]
    parts += [
        '{{ if eq .Role "user" }}{{ .Content }}{{ if $last }}',
        to_last_answer,
        "{{ else }}",
        to_answer,
        "{{ end }}",
    ]
    parts += ['{{ else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}', to_question, "{{ end }}"]
    return "".join([*parts, "{{ end }}{{ end }}"])


def modelfile(student: ModelInfo, name: str) -> str:
    stops = [student.tokenizer.decode([token]) for token in dict.fromkeys(student.stop_ids)]
    lines = [f'FROM "./{name}"', f'TEMPLATE """{_template(student.tokenizer)}"""']
    # The file itself stops on all of them, and a Modelfile cannot hold every text.
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if re.fullmatch(r'[^"\r\n]+', stop)]
    return "\n".join([*lines, "PARAMETER repeat_penalty 1", ""])
