"""How torch's operations act on jets, one class to a module. A rule only reads arguments."""

from sigmatower.torch.rules import activations as activations
from sigmatower.torch.rules import arithmetic as arithmetic
from sigmatower.torch.rules import attention as attention
from sigmatower.torch.rules import autograd as autograd
from sigmatower.torch.rules import bilinear as bilinear
from sigmatower.torch.rules import creation as creation
from sigmatower.torch.rules import decompositions as decompositions
from sigmatower.torch.rules import elementwise as elementwise
from sigmatower.torch.rules import indexing as indexing
from sigmatower.torch.rules import linear as linear
from sigmatower.torch.rules import losses as losses
from sigmatower.torch.rules import matrices as matrices
from sigmatower.torch.rules import moving as moving
from sigmatower.torch.rules import normalisation as normalisation
from sigmatower.torch.rules import ordering as ordering
from sigmatower.torch.rules import piecewise as piecewise
from sigmatower.torch.rules import plain as plain
from sigmatower.torch.rules import reductions as reductions
from sigmatower.torch.rules import refusals as refusals
from sigmatower.torch.rules import sampling as sampling
from sigmatower.torch.rules import special as special
from sigmatower.torch.rules import spectra as spectra
from sigmatower.torch.rules import views as views
