"""`gkd-plus copy`: the recipes and accelerate configs that come with the package."""

import shutil
from pathlib import Path

_SHIPPED = Path(__file__).parents[1] / "shipped"


def shipped_files(folder: str = "") -> list[Path]:
    """Relative to the folder that they are copied to."""
    kinds = ["recipes", "accelerate_configs"] if not folder else [folder]
    found = (path for kind in kinds for path in sorted((_SHIPPED / kind).rglob("*")))
    return [path.relative_to(_SHIPPED) for path in found if path.is_file() and "__pycache__" not in path.parts]


def copy_shipped(names: list[Path], target: Path) -> list[Path]:
    """A file that is there already stays as it is. Returns those of them that differ from ours."""
    changed = []
    for name in names:
        if not (target / name).exists():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(_SHIPPED / name, target / name)
        elif (target / name).read_bytes() != (_SHIPPED / name).read_bytes():
            changed.append(name)
    return changed


def copy(target: Path) -> None:
    changed = copy_shipped(shipped_files(), target)
    print(
        f"The recipes are in {target / 'recipes'}, and the launcher's configs are in {target / 'accelerate_configs'}."
    )
    if changed:
        print(f"These were there already with other contents, and have been left: {', '.join(map(str, changed))}")
