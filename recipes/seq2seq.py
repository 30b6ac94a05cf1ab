"""The same job as `gkd-plus seq2seq`. Usage: python recipes/seq2seq.py --config RECIPE.yaml [--option value ...]"""

from gkd_plus.cli.main import main

if __name__ == "__main__":
    main("seq2seq")
