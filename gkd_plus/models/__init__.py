"""A model seen as hidden states plus an output head, and ways to copy or shrink one."""
