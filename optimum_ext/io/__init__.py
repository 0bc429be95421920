"""Users' files, images, URLs and checkpoints."""
