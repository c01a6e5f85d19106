"""Lightning shares a ``DataLoader`` out between ranks only when it is given one itself."""

import inspect

from pinflow import _frameworks
from pinflow._numbers import is_instance

_UNSHARED_SAMPLERS = ("RandomSampler", "SequentialSampler")


def check_is_shared_out(loader: object) -> None:
    """Fails if wrapping ``loader`` makes every rank of a Lightning ``Trainer`` see all of it."""
    _, world_size = _frameworks.process_group() or (0, 1)
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    is_whole = any(is_instance(sampler, "torch.utils.data", name) for name in _UNSHARED_SAMPLERS)
    if world_size > 1 and is_whole and _trainer_would_share_it():
        raise ValueError(
            "Lightning adds a DistributedSampler only to a DataLoader that it is given itself, so "
            "every rank would see every record. Give the DataLoader inside prefetch a "
            "DistributedSampler, or give the Trainer use_distributed_sampler=False"
        )


def _trainer_would_share_it() -> bool:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if "lightning" in frame.f_globals.get("__name__", "").partition(".")[0]:
            connector = getattr(frame.f_locals.get("self"), "_accelerator_connector", None)
            if connector is not None:
                return bool(getattr(connector, "use_distributed_sampler", False))
    return False
