from torchbandits.kernels import DTYPES

__all__ = ["DTYPES"]
