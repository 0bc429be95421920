"""The self-check, and the small models that it runs."""
