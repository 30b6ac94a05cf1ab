"""The same job as `gkd-plus embedding`. Usage: python recipes/embedding.py --config RECIPE.yaml [--option value ...]"""

from gkd_plus.cli.main import main

if __name__ == "__main__":
    main("embedding")
