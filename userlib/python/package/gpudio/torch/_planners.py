"""Tells which planners let the checkpoint writer and reader work on many tensors at once.

PyTorch's classes finish with one tensor before they ask for the next, so a planner may hand over
the same buffer each time. Only a planner that keeps the default hooks is known not to.
"""

import torch.distributed.checkpoint as dcp


def saves_in_place(planner: dcp.SavePlanner) -> bool:
    """Whether the planner hands over the state's own tensors."""
    hooks = ("resolve_data", "lookup_object", "transform_object")
    return _has_default_hooks(planner, dcp.DefaultSavePlanner, hooks)


def loads_in_place(planner: dcp.LoadPlanner) -> bool:
    """Whether the planner hands over the state's own tensors, and does nothing to commit them."""
    hooks = ("resolve_tensor", "commit_tensor", "lookup_tensor", "transform_tensor", "load_bytes")
    return _has_default_hooks(planner, dcp.DefaultLoadPlanner, hooks)


def resolves_in_batches(planner: dcp.LoadPlanner) -> bool:
    """Whether the planner says that it may be asked for several tensors before their commits."""
    return getattr(planner, "supports_batched_resolve", False) is True


def _has_default_hooks(planner: object, default: type, hooks: tuple[str, ...]) -> bool:
    """Whether each of the planner's methods named in `hooks` is still that of `default`."""
    return all(
        getattr(getattr(planner, hook, None), "__func__", None) is getattr(default, hook)
        for hook in hooks
    )
