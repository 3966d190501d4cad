"""The processes that take a step together."""

import torch
import torch.distributed as dist
from torch import Tensor


class Ranks:
    """A process group, by default the whole world, which may be this process alone."""

    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        self._group = group
        self.alone = not (
            dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1
        )

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        if not self.alone:
            dist.all_reduce(tensor, group=self._group)
        return tensor

    def agree(self, tensor: Tensor) -> Tensor:
        """Take the first rank's values, in place, since rounding may differ between machines."""
        if not self.alone:
            dist.broadcast(tensor, group=self._group, group_src=0)
        return tensor

    def decide(self, choice: bool, device: torch.device) -> bool:
        """The first rank's choice, so that all go on to make the same calls."""
        return choice if self.alone else bool(self.agree(torch.tensor(int(choice), device=device)))
