from torchbandits.kernels.jit import listed

__all__ = ["listed"]
