"""Takes a causal family through a real step and through sampling, against each row alone.

`python -m tests.families` writes the manual's table from all that can be built tiny.
"""

import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from datasets import Dataset
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, TrainerCallback

from gkd_plus.generation.sampling import sample
from gkd_plus.generation.settings import Sampling
from gkd_plus.layouts.padding_free import surely_padding_free
from gkd_plus.models.fast.end_to_end import end_to_end_of
from tests import architectures, reference, tiny
from tests.cuda_path import cuda_path

PAGE = Path(__file__).parents[1] / "docs/reference/models.md"
OPENING = "<!-- The sweep writes what follows. -->"
# They open alike, and most are longer than the windows.
IDS = [[5, 6, 7, *(9 + (row + 3) * i * i % 290 for i in range(count))] for row, count in enumerate((20, 2, 9, 14))]
DATA = Dataset.from_list([{"input_ids": ids, "labels": [-100] * 4 + ids[4:]} for ids in IDS])
_SETTINGS = {"is_decoder": True, "max_position_embeddings": 47}  # The rows together have more tokens than that.
_RANDOM_IN_TRAINING = {"phimoe"}  # Its router draws its experts.
WAYS = ("end to end", "end to end, but side by side in attention", "padded", "refused")


@dataclass(frozen=True)
class Family:
    rows: str
    fixed_shapes: bool = False

    @property
    def is_fast(self):
        return self.rows in WAYS[:2] and self.fixed_shapes


def save_pair(kind, folder):
    """False if the family cannot be built tiny, or cannot be loaded as it was saved."""
    try:
        settings = {
            name: value for name, value in _SETTINGS.items() if getattr(AutoConfig.for_model(kind), name, -1) != -1
        }
        for seed, role in enumerate(("student", "teacher")):
            model = architectures.build(f"AutoModelForCausalLM/{kind}", seed, **settings)
            model.generation_config = GenerationConfig(eos_token_id=2, pad_token_id=0)
            model.save_pretrained(folder / role)
            if model.config.model_type != kind:  # It is the text part of a larger model.
                architectures.config(kind, **settings, architectures=[type(model).__name__]).save_pretrained(
                    folder / role
                )
            tiny.tokenizer().save_pretrained(folder / role)
        alone(AutoModelForCausalLM.from_pretrained(folder / "student"), IDS[0])
    except Exception:
        return False
    return True


def alone(model, ids):
    return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]


def examine(kind, folder, path=cuda_path):
    """Raises if anything is off. None if there is no tiny model of the `kind`."""
    if not save_pair(kind, folder):
        return None
    student, teacher = (AutoModelForCausalLM.from_pretrained(folder / role) for role in ("student", "teacher"))
    with path():
        try:
            options = {"fixed_shape_decoding": True}
            options["activation_checkpointing"] = student.supports_gradient_checkpointing
            trainer = tiny.gkd(folder, folder / "run", data=DATA, **options)
        except ValueError as refusal:
            assert kind in str(refusal)
            return Family("refused")
        parts = trainer.distillation_parts
        _check_samples(trainer.model, student, parts.loaded.writer.decoder)
        trainer.add_callback(gradients := _Gradients())
        trainer.train()
    loss = reference.loss(*(torch.cat([alone(model, ids)[3:-1] for ids in IDS]) for model in (student, teacher)))
    if kind not in _RANDOM_IN_TRAINING:
        assert_close(tiny.logged(trainer, "loss")[0], loss.item(), rtol=1e-4, atol=1e-7)
        gradients.check(student, loss)
    decoder = parts.loaded.writer.decoder
    pads_attention = surely_padding_free(parts.step.layout) and end_to_end_of(trainer.model).verdict.pads_attention
    rows = WAYS[pads_attention] if surely_padding_free(parts.step.layout) else "padded"
    return Family(rows, decoder.is_on and decoder._is_checked)


class _Gradients(TrainerCallback):
    def on_pre_optimizer_step(self, *args, model, **kwargs):
        self.found = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}

    def check(self, plain, loss):
        loss.backward()
        pairs = [(self.found[name], p.grad) for name, p in plain.named_parameters() if p.grad is not None]
        found, expected = (torch.cat([each.flatten() for each in side]) for side in zip(*pairs, strict=True))
        assert (found - expected).norm() < 1e-3 * expected.norm()


@torch.no_grad()
def _check_samples(model, plain, decoder):
    """Each token is the likeliest without a cache. Where `generate` itself differs from that, it is the measure."""
    # A sample ends at the padding token, which RoBERTa would leave out of its positions.
    config, failure = GenerationConfig(do_sample=False, max_new_tokens=9, pad_token_id=0, eos_token_id=0), None
    try:
        written = sample(model, [*IDS, IDS[0]], Sampling(config, torch.device("cpu")), 0, decoder=decoder)
    except Exception as error:
        failure = error
    if failure:
        with suppress(type(failure)):
            plain.generate(torch.tensor([IDS[0]]), config)
            raise AssertionError("Only our sampling fails.") from failure
        return
    for ids, new in zip(IDS, written, strict=False):
        logits = alone(plain, ids + new)[len(ids) - 1 : -1]
        if (logits.amax(-1) - logits[range(len(new)), new]).max() > 1e-4:
            assert (
                not decoder._is_checked and new == plain.generate(torch.tensor([ids]), config)[0, len(ids) :].tolist()
            )


def sweep():
    found = {}
    for kind in architectures.CAUSAL:
        with tempfile.TemporaryDirectory() as folder:
            try:
                found[kind] = examine(kind, Path(folder))
            except Exception as error:
                error.add_note(f"The family is {kind}.")
                raise
    return {kind: family for kind, family in found.items() if family}


def table(families):
    trained = [family for family in families.values() if family.rows != "refused"]
    fast = sum(family.is_fast for family in trained)
    lines = [f"Of {len(families)} families, {len(trained)} train, and {fast} of those take both fast paths.", ""]
    lines += ["| Rows | Fixed-shape decoding | Families, by `model_type` |", "|---|---|---|"]
    for each in sorted(set(families.values()), key=lambda each: (WAYS.index(each.rows), not each.fixed_shapes)):
        kinds = ", ".join(f"`{kind}`" for kind in sorted(families) if families[kind] == each)
        lines.append(f"| {each.rows} | {'yes' if each.fixed_shapes else 'no'} | {kinds} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(f"{PAGE.read_text().partition(OPENING)[0]}{OPENING}\n\n{table(sweep())}")
