"""Time and memory of reading, checking and tokenizing a file, at a usual size and at ten times that, under a cap."""

import argparse
import json
import os
import resource
import tempfile
import threading
from itertools import cycle, islice
from pathlib import Path

from harness import measured, medians, memory, report, save

# Rows, whether they are long, and whether the file is one JSON array.
CASES = {
    "10,000 rows": (10_000, False, False),
    "100,000 rows": (100_000, False, False),
    "100,000 rows in an array": (100_000, False, True),
    "16 rows of 0.5 MB": (16, True, False),
    "160 rows of 0.5 MB": (160, True, False),
}
CAP = 2 << 30  # Bytes of the process's data segment, with its libraries'.


def write_rows(source: Path, path: Path, rows: int, long: bool, array: bool) -> None:
    with path.open("w") as file:
        file.write("[" * array)
        for index, row in enumerate(islice(cycle(map(json.loads, source.read_text().splitlines())), rows)):
            answer = row["answer"] * (500_000 // len(row["answer"])) if long else row["answer"]
            file.write("," * (array and index > 0))
            print(json.dumps({"question": f"{index}. {row['question']}", "answer": answer}), file=file)
        file.write("]" * array)


def run_case(source: Path, case: str, folder: str) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    os.environ["HF_DATASETS_CACHE"] = folder
    from transformers import AutoTokenizer

    from gkd_plus.data.encode.causal import CausalEncoder
    from gkd_plus.data.encode.lengths import Budget
    from gkd_plus.data.prepare import prepare_dataset
    from gkd_plus.data.sources import load_source

    path, rows = Path(folder, "rows.json"), CASES[case][0]
    write_rows(source, path, *CASES[case])
    encoder = CausalEncoder(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"), Budget(1024))
    # The results are memory-mapped files, whose pages count as resident but can be dropped. So the heap is watched.
    heap, done = [memory("RssAnon")], threading.Event()

    def watch() -> None:
        while not done.wait(0.1):
            heap.append(memory("RssAnon"))

    threading.Thread(target=watch, daemon=True).start()
    seconds = []
    for _ in ("cold", "cached"):
        with measured() as result:
            assert len(prepare_dataset(load_source(str(path), "train"), encoder, "train")) == rows
        seconds.append(result["seconds"])
    done.set()
    report({"seconds": seconds[0], "cached_seconds": seconds[1], "extra_heap_mib": max(heap) - heap[0]})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="JSONL with `question` and `answer`. Its rows are numbered and repeated."
    )
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--case", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.case:
        with tempfile.TemporaryDirectory() as folder:
            run_case(args.data, args.case, folder)
    else:
        save("data", medians(list(CASES), args.repeats))
