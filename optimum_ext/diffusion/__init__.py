"""Stock diffusers pipelines in graphs. The pipeline's own loop runs; only its networks and timesteps change place."""
