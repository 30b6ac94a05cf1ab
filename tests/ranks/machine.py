"""One rank of a machine that shares no folder with the others: `machine.py FOLDER STUDENT ADAPTER FLAG...`."""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    folder, full, adapter, *flags = sys.argv[1:]
    os.chdir(folder)
    os.environ["HF_DATASETS_CACHE"] = str(Path(folder, "data_cache"))

    import pytest

    from gkd_plus.cli.main import run
    from gkd_plus.core.distributed import gathered, local_rank, rank

    for name, student in (("full", full), ("lora", adapter)):
        job = [
            "gkd",
            *flags,
            f"--output_dir={name}",
            f"--model_name_or_path={student}",
            "--resume_from_checkpoint=true",
        ]
        run([*job, "--max_steps=3"])
        if rank() > 0 and local_rank() == 0:  # As if this machine had died while it wrote the last checkpoint.
            Path(name, "checkpoint-3/trainer_state.json").unlink()
        gathered([])
        run([*job, "--max_steps=4"])
    with pytest.raises(ValueError, match="do not share"):
        run(["cache", *flags, f"--model_name_or_path={full}", "--lmbda=0", "--teacher_cache_dir=cache"])
