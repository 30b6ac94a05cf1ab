"""Real ranks against one process. Each layout is launched once, for all its scenarios that are selected."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from tests.ranks import scenarios
from tests.ranks.launch import assert_succeeded, needs_deepspeed, python


def case(layout, ranks, scenario):
    marks = [pytest.mark.xdist_group(f"{layout}x{ranks}"), *[needs_deepspeed] * layout.startswith("zero")]
    marks += [pytest.mark.slow] * (scenario not in scenarios.QUICK.get((layout, ranks), ()))
    return pytest.param(layout, ranks, scenario, id=f"{layout}x{ranks}-{scenario.__name__}", marks=marks)


CASES = [case(*key, scenario) for key, group in scenarios.LAUNCHES.items() for scenario in group]
_launches, _references = {}, {}


@pytest.mark.parametrize(("layout", "ranks", "scenario"), CASES)
def test_guarantee(request, zoo, tmp_path_factory, layout, ranks, scenario):
    if (layout, ranks) not in _launches:
        folder = tmp_path_factory.mktemp(layout)
        chosen = [item.callspec.params for item in request.session.items if item.function is test_guarantee]
        names = [each["scenario"].__name__ for each in chosen if (each["layout"], each["ranks"]) == (layout, ranks)]
        _launches[layout, ranks] = folder, python("-m", "tests.ranks.worker", layout, ranks, zoo, folder, *names)
    (folder, launch), name = _launches[layout, ranks], scenario.__name__
    files = [folder / f"{name}.{rank}.pt" for rank in range(ranks)]
    assert all(file.exists() for file in files), launch.stdout.rpartition("SCENARIO")[2][:9000]
    results = [torch.load(file, weights_only=False) for file in files]
    if name.startswith("resume"):
        return check_export(folder / name / "final", results[0]["logits"])
    if scenario not in _references:
        _references[scenario] = scenario(scenarios.Setting(zoo, tmp_path_factory.mktemp("single")))
    expected = dict(_references[scenario])
    update = expected.pop("update", None)
    for result in results:
        if update is not None:
            assert (result.pop("update") - update).norm() < 1e-5 * update.norm()
        assert_close(result, expected, rtol=1e-5, atol=1e-8, check_dtype=False)


@pytest.mark.slow
def test_a_sharded_teacher_of_any_architecture_is_the_whole_one(zoo, tmp_path):
    """Three ranks get slices of unequal size."""
    assert_succeeded(python("-m", "tests.ranks.worker", "ddp", 3, zoo, tmp_path, "every_architecture"))
    verdicts = torch.load(tmp_path / "every_architecture.0.pt")
    print(f"{len(verdicts)} architectures")
    assert len(verdicts) > 200 and not {name: fault for name, fault in verdicts.items() if fault}


def check_export(folder, logits):
    if (folder / "adapter_config.json").exists():
        model = AutoPeftModelForCausalLM.from_pretrained(folder)
        assert_close(model(**scenarios.probe(model)).logits, logits)
        folder /= "merged"
    auto = AutoModelForSeq2SeqLM if "t5" in folder.parent.name else AutoModelForCausalLM
    model, loading = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    assert_close(model(**scenarios.probe(model)).logits, logits, rtol=1e-4, atol=1e-4)
