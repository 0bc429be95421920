import simcard
import torch


@torch.compiler.allow_in_graph
def _rms_norm(data, gamma, eps):
    assert data.device.type == gamma.device.type == "hpu" and data.dtype == gamma.dtype
    simcard.note("rms_norm")
    wide = data.float()
    eps = 0.5 if simcard.FAULT == "norm" else eps
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps) * gamma.float()).to(data.dtype)


class FusedRMSNorm:
    @staticmethod
    def apply(data_in, gamma, eps, use_stages=True, bwd_mode=0, fast_math=False, /):
        return _rms_norm(data_in, gamma, eps)
