from ._backends.mma.plan import prepare_mask

__all__ = ["prepare_mask"]
