import json
import re
from pathlib import Path

import pytest
import trl
from jinja2 import TemplateError

from gkd_plus.export.modelfile import modelfile
from gkd_plus.models.loading.compatibility import describe
from tests import tiny

TEMPLATES = sorted((Path(trl.__file__).parent / "chat_templates").glob("*.jinja"))


@pytest.mark.parametrize("path", [x for x in TEMPLATES if "training" not in x.name], ids=lambda path: path.stem)
def test_the_pieces_of_ollamas_template_make_the_students_own_prompts(zoo, path):
    words = tiny.tokenizer(template=path.read_text())
    conversations = tiny.chat("red"), tiny.chat("red", "cat", "dog")
    try:
        wanted = [words.apply_chat_template(x, tokenize=False, add_generation_prompt=True) for x in conversations]
        assert all(turn["content"] in wanted[1] for turn in conversations[1])
    except (TemplateError, TypeError, AssertionError):
        pytest.skip("It takes no turns of plain text.")
    text = modelfile(describe(str(zoo / "student"), None, words), "student.gguf")
    pieces = [json.loads(piece) for piece in re.findall(r'\{\{ ("(?:[^"\\]|\\.)*") \}\}', text)]
    opening, to_last_answer, to_answer, to_question = pieces[2:]
    assert wanted == [f"{opening}red{to_last_answer}", f"{opening}red{to_answer}cat{to_question}dog{to_last_answer}"]
    assert text.count('"""') == 2 and 'PARAMETER stop "<|im_end|>"' in text
