"""The same job as `gkd-plus sft`. Usage: python recipes/sft.py --config RECIPE.yaml [--option value ...]"""

from gkd_plus.cli.main import main

if __name__ == "__main__":
    main("sft")
