"""Timing this package beside stock, in one run."""
