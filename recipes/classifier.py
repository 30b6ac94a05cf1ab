"""The same job as `gkd-plus classifier`. Usage: python recipes/classifier.py --config RECIPE.yaml [--option value]"""

from gkd_plus.cli.main import main

if __name__ == "__main__":
    main("classifier")
