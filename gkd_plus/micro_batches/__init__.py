"""`micro_batch_tokens`: a step's rows in micro-batches of about so many tokens."""
