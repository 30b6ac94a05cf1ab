import json
import re

import pytest

import gkd_plus
from gkd_plus.cli.help import OPTIONS
from gkd_plus.cli.main import run
from gkd_plus.cli.recipes.recipe import JOBS
from gkd_plus.config.declaring import declared
from tests.ranks.launch import ROOT, python

WITHOUT_TORCH = """
import sys
from gkd_plus.cli.main import main
try:
    main()
finally:
    print("torch is", "imported" if "torch" in sys.modules else "not imported")
"""


@pytest.mark.parametrize(
    ("words", "answer"),
    [
        (["--version"], "gkd-plus "),
        (["--help"], "init"),
        (["gkd", "--help"], "--lmbda"),
        (["eval", "--help"], "--student"),
        (["gkd", "--lamda=1"], "Did you mean `lmbda`"),
        (["inspect", "--max_completion_length", "5"], "Did you mean `max_new_tokens`"),
        (["report", ROOT / "tests/stored/v1/run", "--output", "{tmp}/page.html"], "Wrote"),
    ],
)
def test_answers_that_do_not_wait_for_torch(tmp_path, words, answer):
    done = python("-c", WITHOUT_TORCH, *(str(word).format(tmp=tmp_path) for word in words))
    assert answer in done.stdout and "torch is not imported" in done.stdout


@pytest.mark.parametrize("job", JOBS)
def test_the_quick_answers_agree_with_the_parser(job, capsys):
    run([job, "--help"])
    shown = set(re.findall(r"^  --(\w+)", capsys.readouterr().out, re.M))
    with pytest.raises(SystemExit):
        run([job, "--help-all"])
    real = set(re.findall(r"^  --(?!no_)(\w+)", capsys.readouterr().out, re.M)) - {"config"}
    ours = {name for name, _ in declared(getattr(gkd_plus, f"{JOBS[job][0]}Config"))} & real
    assert len(ours) > 10 and ours <= shown <= real
    assert not real - set(json.loads(OPTIONS.read_text())[job]["names"].split())
