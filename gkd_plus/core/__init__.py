"""What every layer uses: collectives, logs, secrets, and the private parts of other libraries."""
