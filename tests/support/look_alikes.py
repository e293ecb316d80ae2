"""A clip of balls that look exactly alike, with its true labels."""

import torch
from torch.nn import functional

HEIGHT = 180
WIDTH = 320


def identical_balls(paths, radius=20):
    """uint8 [T, 3, HEIGHT, WIDTH] and labels [T, HEIGHT, WIDTH], from centres [balls, T, 2] as (y, x) in pixels."""
    noise = torch.rand(1, 1, HEIGHT // 4, WIDTH // 4, generator=torch.Generator().manual_seed(0))
    lawn = functional.interpolate(noise, (HEIGHT, WIDTH), mode="bilinear")[0] * 30
    frames = paths.shape[1]
    video = (lawn + torch.tensor([60, 130, 70])[:, None, None]).repeat(frames, 1, 1, 1)
    labels = torch.zeros(frames, HEIGHT, WIDTH, dtype=torch.uint8)
    for number, path in enumerate(paths, start=1):
        down = (torch.arange(HEIGHT)[:, None] - path[:, 0, None, None]) / radius
        right = (torch.arange(WIDTH) - path[:, 1, None, None]) / radius
        inside = down**2 + right**2 <= 1
        light = 1 - 0.25 * ((down + 0.4) ** 2 + (right + 0.4) ** 2)
        ball = light[:, None] * torch.tensor([250, 90, 40])[:, None, None]
        video = torch.where(inside[:, None], ball, video)
        labels[inside] = number
    return video.to(torch.uint8), labels


def straight_paths(frames, *ends):
    """Centres [balls, frames, 2], from each ball's (start, end)."""
    start, end = torch.tensor(ends, dtype=torch.float32).unbind(1)
    return torch.lerp(start[:, None], end[:, None], torch.linspace(0, 1, frames)[:, None])
