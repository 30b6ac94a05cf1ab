"""The same job as `gkd-plus distillation`.

Usage: python recipes/distillation.py --config RECIPE.yaml [--option value ...]
"""

from gkd_plus.cli.main import main

if __name__ == "__main__":
    main("distillation")
