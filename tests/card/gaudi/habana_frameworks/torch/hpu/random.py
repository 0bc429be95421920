"""Random ops draw from the host's generator."""

import torch


def get_rng_state(device="hpu"):
    return torch.get_rng_state()


def get_rng_state_all():
    return [get_rng_state()]


def set_rng_state(state, device="hpu"):
    pass


def set_rng_state_all(states):
    pass
