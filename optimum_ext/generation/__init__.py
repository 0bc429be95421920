"""Generation: one engine, with a scheduler on the host and a runner on the device, and its clients."""
