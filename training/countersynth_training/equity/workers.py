"""Which DataLoader worker this is."""

from torch.utils.data import get_worker_info


def worker_seed() -> int | None:
    """Another for each worker that a DataLoader starts, and None outside workers."""
    worker = get_worker_info()
    return None if worker is None else worker.seed
