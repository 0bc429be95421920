"""`image-to-text --output_file`."""
