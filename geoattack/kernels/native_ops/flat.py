"""On a CPU a flat step is a sliver of the model's own time, so this back end shares torch's."""

from geoattack.kernels.torch_ops.flat import l2_step, linf_step

__all__ = ["l2_step", "linf_step"]
