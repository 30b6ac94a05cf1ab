"""Loading, checking, sharding and caching the teacher."""
