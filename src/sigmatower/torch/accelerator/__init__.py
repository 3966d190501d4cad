"""Answer `torch.autograd.grad` with jets, in code that was written for autograd.

`recording` notes each operation that starts from a batch of points on a `tape`, and gives `pending`
tensors; `gradients` does the same for a derivative. When a number is needed, `forcing` runs what it
can as `passes` on jets, and the rest on autograd. `reach` and `watching` make up for the ways in
which the graph of jets differs from autograd's. `switching` stops all this while it gains nothing.
"""

from sigmatower.torch.accelerator.api import accelerate

__all__ = ["accelerate"]
