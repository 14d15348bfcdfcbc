"""An adapter as methods hold it: tensors, in which B·A is the whole change to a layer's weight.

LoRA's scale is folded into B, so adapters of any rank and alpha can be compared and added.
A server imports this with the methods, so torch is imported only inside functions.
"""

from collections.abc import Mapping

from sealfed.base import lowrank
from sealfed.base.arrays import Tensors
from sealfed.base.lowrank import A, B, Factors


def matrices(state: Tensors) -> dict[str, Factors]:
    """By the name of the module that each adapts."""
    return lowrank.by_module({name: tensor.numpy() for name, tensor in state.items()})


def head(state: Tensors) -> Tensors:
    """The tensors that train whole, such as a classifier's."""
    return {name: tensor for name, tensor in state.items() if not name.endswith((A, B))}


def tensors(adapter: Mapping[str, Factors]) -> Tensors:
    import torch

    return {name: torch.from_numpy(array) for name, array in lowrank.as_arrays(adapter).items()}


def cut(state: Tensors, most: int) -> Tensors:
    """Truncate to the first ranks, which are the strongest in an adapter in SVD form."""
    return state | tensors({name: f.cut(most) for name, f in matrices(state).items()})


def padded(state: Tensors, like: Tensors) -> Tensors:
    """The adapter with zeros for the ranks that only `like` has. Other tensors stay as they are."""
    import torch

    wide = {name: torch.zeros_like(like[name]) for name in state if name.endswith((A, B))}
    for name, tensor in wide.items():
        tensor[: state[name].shape[0], : state[name].shape[1]] = state[name]
    return state | wide


def rank(state: Tensors) -> int:
    """The adapter's rank. A layer that is narrower than this has a lower one."""
    return max(len(tensor) for name, tensor in state.items() if name.endswith(A))
