"""The terms of the loss. Each file of a language-model term holds one `Term`."""
