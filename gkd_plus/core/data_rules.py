"""A stored run or cache goes on with the rules by which its rows were split and encoded.

The first rules hold rows out at random, cut them at default lengths, and leave none out for what a template does to it.
What was stored under them does not say so.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

KEY, FIRST, CURRENT = "data_rules", 1, 2


def rules_in(stored: Mapping[str, Any]) -> int:
    if (rules := stored.get(KEY, FIRST)) > CURRENT:
        raise ValueError("This run or cache was written by a later gkd_plus. Upgrade the package.")
    return rules


def rules_in_file(path: Path) -> int:
    return rules_in(json.loads(path.read_bytes()) if path.is_file() else {})
