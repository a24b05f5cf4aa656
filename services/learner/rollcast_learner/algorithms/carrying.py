"""Passing what an algorithm trains besides its policy, such as IQL's critics, through `--init-from`."""

import hashlib
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rollcast_learner.algorithms.base import Algorithm
from rollcast_learner.algorithms.optimiser import Optimiser
from rollcast_learner.algorithms.saving import Saver, Snapshot
from rollcast_proto.spaces import Array


class Network(NamedTuple):
    """A module or a single tensor that the algorithm keeps outside the policy."""

    tensors: dict[str, Tensor]  # by their names in a checkpoint
    optimised: bool
    initial_hashes: set[bytes]  # hashes that identify its copies; empty for a copy of the policy's weights


class Carrier:
    """Transfers the networks that an optimiser has trained, and the target copies that `setup` made.

    Other modules, such as an anchor or a teacher, are rebuilt from the new run's settings. An algorithm with
    a `take_over` method also gets the scalars that the earlier run kept.
    """

    def __init__(self, algorithm: Algorithm, attributes: Collection[str]) -> None:
        """Create it after `setup` has run. `attributes` names what is checkpointed."""
        self._kind = type(algorithm)
        self._take_over = getattr(algorithm, "take_over", None)
        self._networks = _networks_of(algorithm, attributes)
        self.is_empty = not (self._networks or self._take_over)

    def select(self, state: Snapshot) -> dict[str, Array]:
        """Pick the arrays to transfer from an algorithm's snapshot."""
        squares = [(name.partition(".squares.")[2], array) for name, array in state.arrays.items()]

        def is_trained(network: Network) -> bool:
            """An optimiser may have adopted a module that never gets a gradient."""
            moved = [array.any() for name, array in squares if name in network.tensors]
            return network.optimised and (any(moved) or not moved)

        trained = [name for name, own in self._networks.items() if is_trained(own)]
        copied = {digest for name in trained for digest in self._networks[name].initial_hashes}
        carried: dict[str, Array] = {}
        for name, own in self._networks.items():
            if name in trained or (own.initial_hashes and own.initial_hashes <= copied):
                carried |= {key: state.arrays[key] for key in own.tensors if key in state.arrays}
        if self._take_over:
            numbers = {name: own for name, own in state.values.items() if isinstance(own, int | float)}
            carried |= _scalars(state.arrays | {name: np.array(float(own)) for name, own in numbers.items()})
        return carried

    @torch.no_grad()
    def load(self, carried: dict[str, Array], shared: type) -> list[str]:
        """Return the networks missing from `carried`. `shared` is the base class common to both runs."""
        setups = [vars(kind)["setup"] for kind in shared.__mro__ if "setup" in vars(kind)]
        made = {name for setup in setups for name in setup.__code__.co_names}
        missing = []
        for name, network in self._networks.items():
            if shared is not self._kind and re.split(r"[.\[]", name)[0] not in made:
                continue  # another subclass may mean something else by this name
            if all(
                key in carried and carried[key].shape == own.shape for key, own in network.tensors.items()
            ):
                for key, tensor in network.tensors.items():
                    tensor.copy_(torch.tensor(carried[key]))
            elif network.optimised and network.initial_hashes:
                missing.append(name)
        if self._take_over and hasattr(shared, "take_over"):
            self._take_over({name: own.item() for name, own in _scalars(carried).items()})
        return missing


def _networks_of(algorithm: Algorithm, attributes: Collection[str]) -> dict[str, Network]:
    """Find the networks outside the policy. The result is empty unless an optimiser trains one."""
    policy = algorithm.policy
    elsewhere = [algorithm, *policy.modules(), *policy.parameters(), *policy.buffers()]
    saver = Saver({id(item): ("", item) for item in elsewhere})
    for name in attributes:
        saver.save(name, vars(algorithm)[name])

    found: dict[str, dict[str, Tensor]] = {}
    optimised: set[int] = set()
    for name, item in saver.seen.values():  # a module comes before its content
        if isinstance(item, Optimiser):
            optimised |= {id(tensor) for tensor in item.parameters if tensor.requires_grad}
        elif isinstance(item, torch.optim.Optimizer):
            optimised |= {id(tensor) for group in item.param_groups for tensor in group["params"]}
        elif name and isinstance(item, nn.Module | Tensor):
            outer = next((own for own in found if name.startswith((f"{own}.", f"{own}["))), name)
            found.setdefault(outer, {}).update({name: item} if isinstance(item, Tensor) else {})
    trained = {
        name
        for name, own in found.items()
        if optimised & set(map(id, own.values()))
        and not (name in own and _is_handed_over(algorithm, own[name]))
    }
    if not trained:
        return {}
    of_policy, networks = _hashes(policy.parameters()), {}
    for name, own in found.items():
        weights = _hashes(tensor for tensor in own.values() if isinstance(tensor, nn.Parameter))
        networks[name] = Network(own, name in trained, set() if weights <= of_policy else weights)
    return networks


@torch.no_grad()
def _is_handed_over(algorithm: Algorithm, tensor: Tensor) -> bool:
    """Whether `handover` already passes the tensor on as a setting, as with SAC's temperature."""
    before, value = algorithm.handover(), tensor.clone()
    tensor.add_(1)
    after = algorithm.handover()
    tensor.copy_(value)
    return after != before


def _scalars(arrays: dict[str, Array]) -> dict[str, Array]:
    return {name: array for name, array in arrays.items() if array.size == 1 and name.isidentifier()}


def _hashes(tensors: Iterable[Tensor]) -> set[bytes]:
    return {hashlib.sha256(own.detach().cpu().double().numpy().tobytes()).digest() for own in tensors}
