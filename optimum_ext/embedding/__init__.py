"""CLIP-style towers in graphs, and embedding many texts or images with them."""
