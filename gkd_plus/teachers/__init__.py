"""The teachers, and how one is checked, loaded, sharded and cached."""
