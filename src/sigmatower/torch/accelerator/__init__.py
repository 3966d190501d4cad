"""Answer `torch.autograd.grad` with jets, in code that was written for autograd.

`recording` puts the operations that start from a batch of points on a `tape`. From the first layer
on it only notes them, and returns `pending` tensors; `gradients` does the same for a derivative.
When a number is needed, `forcing` runs what it can as `passes` on jets, and the rest on autograd.
`switching` stops all this while it gains nothing.
"""

from sigmatower.torch.accelerator.api import accelerate

__all__ = ["accelerate"]
