"""What each command does, from a typed config."""
