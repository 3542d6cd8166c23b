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
