import pytest
from datasets import Dataset

from tests import tiny


@pytest.fixture
def flags(zoo, tmp_path):
    Dataset.from_list([{"question": q, "answer": a} for q, a in tiny.pairs(8)]).to_json(tmp_path / "rows.jsonl")
    others = [{"question": f"{q} too", "answer": f"{a} too"} for q, a in tiny.pairs(8, seed=1)]
    Dataset.from_list(others).to_json(tmp_path / "held_out.jsonl")

    def make(student="student", teacher="teacher", **options):
        recipe = {"model_name_or_path": zoo / student, "teacher_model_name_or_path": teacher and zoo / teacher}
        recipe |= {"dataset_name": tmp_path / "rows.jsonl", "output_dir": tmp_path / "out", "use_cpu": True}
        recipe |= {"max_steps": 2, "logging_steps": 1, "report_to": "none"}
        recipe |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        return [f"--{key}={value}" for key, value in (recipe | options).items() if value is not None]

    return make
