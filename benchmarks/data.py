"""Time and memory of reading, checking and tokenizing a JSONL file, at two sizes."""

import argparse
import json
import os
import tempfile
import threading
from itertools import cycle, islice
from pathlib import Path

from harness import measured, medians, memory, report, save


def run_case(source: Path, rows: int, folder: str) -> None:
    os.environ["HF_DATASETS_CACHE"] = folder
    from transformers import AutoTokenizer

    from gkd_plus.data.encoding import CausalEncoder
    from gkd_plus.data.lengths import Budget
    from gkd_plus.data.prepare import prepare_dataset
    from gkd_plus.data.sources import load_source

    path = Path(folder, "rows.jsonl")
    with path.open("w") as file:
        for index, row in enumerate(islice(cycle(map(json.loads, source.read_text().splitlines())), rows)):
            print(json.dumps(row | {"question": f"{index}. {row['question']}"}), file=file)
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
    parser.add_argument("--case", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.case:
        with tempfile.TemporaryDirectory() as folder:
            run_case(args.data, args.case, folder)
    else:
        save("data", medians(["20000", "200000"], args.repeats))
