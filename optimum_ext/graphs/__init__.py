"""Buckets, the bounded graph cache, and the runtime that an optimized model carries."""
