import math

import numpy as np
import pytest
import torch

import rlle


def force_of_equation_1(particles):
    """sum_j grad_i k(u_i, u_j) / sum_j k(u_i, u_j), with loops and the kernel's derivative by hand."""
    count = len(particles)
    squared = np.array([[np.sum((a - b) ** 2) for b in particles] for a in particles])
    bandwidth = np.median(squared) / math.log(count + 1)
    force = np.zeros_like(particles)
    for i in range(count):
        kernel = [math.exp(-squared[i, j] / bandwidth) for j in range(count)]
        for j in range(count):
            force[i] += -2 * (particles[i] - particles[j]) / bandwidth * kernel[j] / sum(kernel)
    return force


def gradient(particles):
    particles = particles.clone().requires_grad_()
    rlle.repulsion(particles).backward()
    return particles.grad


@pytest.mark.parametrize("count", [2, 3, 10])
def test_gradient_is_the_force_of_equation_1(count):
    particles = torch.randn(count, 4, 5, dtype=torch.float64)
    np.testing.assert_allclose(count * gradient(particles), force_of_equation_1(particles.numpy()), atol=1e-12)


def test_close_particles_far_from_the_origin_keep_their_precision():
    particles = 5 + 1e-3 * torch.randn(10, 200)
    expected = force_of_equation_1(particles.double().numpy())
    np.testing.assert_allclose(10 * gradient(particles), expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("count", [1, 2, 5])
def test_identical_particles_feel_no_force_and_give_no_nan(count):
    particles = torch.ones(count, 7)
    assert rlle.repulsion(particles).item() == pytest.approx(math.log(count))
    assert not gradient(particles).any()


def test_autocast_changes_nothing():
    particles = torch.randn(6, 30)
    with torch.autocast("cpu", torch.bfloat16):
        inside = rlle.repulsion(particles)
    assert inside == rlle.repulsion(particles)
