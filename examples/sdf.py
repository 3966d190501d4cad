"""The signed distance field of a torus, and its curvature.

The data are 1000 points of the surface and their normals. The field f is zero there, and obeys the
eikonal equation |∇f| = 1 nearby. Its Hessian, which the loss never sees, gives the curvatures.
"""

import torch
from training import minimise, mlp, relative_error, report, start

import sigmatower as st
from sigmatower.torch import derivatives, gradient, hessian

RING, TUBE = 0.7, 0.3  # the two radii


def torus(angles):
    """The points at these angles around the ring and around the tube, and their normals."""
    ring, tube = angles.T
    outward = torch.stack([ring.cos(), ring.sin(), 0 * ring], 1)
    normal = torch.stack([tube.cos() * ring.cos(), tube.cos() * ring.sin(), tube.sin()], 1)
    return RING * outward + TUBE * normal, normal


def distance(xyz):
    return torch.hypot(xyz[:, :2].norm(dim=1, keepdim=True) - RING, xyz[:, 2:]) - TUBE


def exact_curvatures(angles):
    """Mean and Gaussian."""
    around_ring = angles[:, 1].cos() / (RING + TUBE * angles[:, 1].cos())
    return (1 / TUBE + around_ring) / 2, around_ring / TUBE


def curvatures(field, xyz):
    """Mean and Gaussian, of the level sets through these points."""
    slope = gradient(field, xyz)[:, :, None]
    length = slope.norm(dim=1, keepdim=True)
    tangent = torch.eye(3) - slope * slope.mT / length**2
    shape = tangent @ hessian(field, xyz)[:, 0] @ tangent / length
    trace = shape.diagonal(0, 1, 2).sum(1)
    return trace / 2, (trace**2 - shape.square().sum((1, 2))) / 2


def main():
    flags = start(__doc__, steps=120, plot="sdf.png")
    cloud, normals = torus(2 * torch.pi * torch.rand(1000, 2))
    net = mlp(3, 20, 20, 20, 1)
    operators = [1, *st.partials(3)]

    def sample():  # near the surface: the distance has kinks on the axis and inside the tube
        return cloud.repeat(3, 1) + 0.1 * (2 * torch.rand(3 * len(cloud), 3) - 1)

    def residuals(xyz):
        f, *slopes = derivatives(net, torch.cat([cloud, xyz]), operators)
        slope, count = torch.cat(slopes, 1), len(cloud)
        return 10 * f[:count], slope[:count] - normals, slope[count:].norm(dim=1) - 1

    turn = torch.linspace(-torch.pi, torch.pi, 101)
    angles = torch.cartesian_prod(turn, turn)
    surface, (mean, gaussian) = torus(angles)[0], exact_curvatures(angles)

    def error():
        return relative_error(curvatures(net, surface)[1], gaussian)

    history = minimise(residuals, net.parameters(), sample, error, flags.steps)

    with torch.no_grad():
        near, (found_mean, found_gaussian) = sample(), curvatures(net, surface)
        print(f"distance: relative error {relative_error(net(near), distance(near)):.2e}")
    print(f"mean curvature: relative error {relative_error(found_mean, mean):.2e}")
    axes = {"angle around the ring": turn, "angle around the tube": turn}
    report(flags.plot, history, axes, found_gaussian, gaussian, "Gaussian curvature")


if __name__ == "__main__":
    main()
