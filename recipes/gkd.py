"""The same job as `gkd-plus gkd`. Usage: python recipes/gkd.py --config RECIPE.yaml [--option value ...]"""

from gkd_plus.cli.main import main

if __name__ == "__main__":
    main("gkd")
