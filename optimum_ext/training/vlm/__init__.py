"""Training a LoRA for a vision-language model, on transformers' `Trainer`."""
