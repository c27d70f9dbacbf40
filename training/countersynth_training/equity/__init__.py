"""Counterfactual augmentation, rebalancing and audits of equity, for any MONAI or PyTorch training loop."""

import lazy_loader

# The names in __init__.pyi load on first use, so `countersynth-train --help` never waits for MONAI.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
