"""The commands that generate images and videos."""
