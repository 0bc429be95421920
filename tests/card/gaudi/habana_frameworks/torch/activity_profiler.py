"""The bridge puts a subclass in place of torch's profiler, and its export takes the path alone."""

import torch


class Profile(torch.autograd.profiler.profile):
    def export_chrome_trace(self, path):
        super().export_chrome_trace(path)


torch.autograd.profiler.profile = Profile
