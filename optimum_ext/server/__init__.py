"""`serve`: OpenAI's routes on one thread, and the model on another."""
