from .plan import prepare_mask

__all__ = ["prepare_mask"]
