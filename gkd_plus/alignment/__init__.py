"""Lines up what two models with different tokenizers say about the same text."""
