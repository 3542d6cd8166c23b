"""The definitions, written plainly in float64 NumPy and without the package."""

import re

import numpy as np


def mask(name, height, width):
    ky, kx = (np.rint(np.fft.fftfreq(n) * n) for n in (height, width))
    radius = np.sqrt(ky[:, None] ** 2 + kx**2)
    a, b, *_ = [*map(float, re.findall(r"[\d.]+", name)), 0, 0]
    ring = (a <= radius) & (radius < b)
    return {"fu": radius >= 0, "lp": radius < a, "hp": radius >= a, "bp": ring, "bs": ~ring}[
        name[:2]
    ]


def band_filter(images, name, fill=0.0):
    images = np.asarray(images, dtype=np.float64)
    return fill + np.fft.ifft2(np.fft.fft2(images - fill) * mask(name, *images.shape[-2:])).real


def leak(delta, name):
    delta = np.asarray(delta, dtype=np.float64)
    return ((delta - band_filter(delta, name)) ** 2).sum((1, 2, 3)) / (delta**2).sum((1, 2, 3))


def linear_attack(weight, clean, labels, method, name, eps, steps):
    """Equations 9 and 10 on logits = weight · x, whose gradient is (softmax − one-hot) · weight."""
    x = clean = np.asarray(clean, dtype=np.float64)
    for _ in range(steps):
        scores = np.exp(x.reshape(len(x), -1) @ weight.T)
        error = scores / scores.sum(1, keepdims=True) - np.eye(len(weight))[labels]
        gradient = band_filter((error @ weight).reshape(x.shape), name)
        if method == "fpgd_l":
            x = x + eps / steps * gradient / np.abs(gradient).mean((1, 2, 3), keepdims=True)
        else:
            x = np.clip(x + eps / steps * np.sign(gradient), clean - eps, clean + eps)
            x = np.clip(x, np.minimum(0, clean), np.maximum(1, clean))
    return x


def smooth_part(images):
    """Moisan's s: the image with mean 0 whose periodic Laplacian is the image of the jumps."""
    x = np.asarray(images, dtype=np.float64)
    jumps = np.zeros_like(x)
    jumps[..., 0, :] += x[..., -1, :] - x[..., 0, :]
    jumps[..., -1, :] += x[..., 0, :] - x[..., -1, :]
    jumps[..., :, 0] += x[..., :, -1] - x[..., :, 0]
    jumps[..., :, -1] += x[..., :, 0] - x[..., :, -1]
    down, across = (2 * np.cos(2 * np.pi * np.arange(n) / n) for n in x.shape[-2:])
    laplacian = down[:, None] + across - 4
    laplacian[0, 0] = np.inf
    return np.fft.ifft2(np.fft.fft2(jumps) / laplacian).real


def periodic_filter(images, name, fill=0.0):
    smooth = smooth_part(images)
    keeps_dc = mask(name, *smooth.shape[-2:])[0, 0]
    return band_filter(np.asarray(images) - smooth, name, fill) + keeps_dc * smooth
