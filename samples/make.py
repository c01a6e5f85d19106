#!/usr/bin/env python3
"""Makes the sample arrays: X-ray frames of two spheres on a turntable, with darks and flats.

They are synthetic. Each pixel has its own offset and gain, which flat-field correction removes.
Needs only Python.
"""

import math
import random
import struct
from collections.abc import Callable
from pathlib import Path

HEIGHT, WIDTH = 48, 64
VIEWS = 24
# Distance from the axis, height and radius in pixels, and attenuation per pixel.
SPHERES = [(0.0, 0.0, 20.0, 0.02), (10.0, 5.0, 6.0, 0.06)]

PIXELS = [(y - HEIGHT / 2, x - WIDTH / 2) for y in range(HEIGHT) for x in range(WIDTH)]
RANDOM = random.Random(1)
OFFSETS = [400 + 200 * RANDOM.random() for _ in PIXELS]
GAINS = [(30_000 + 6000 * RANDOM.random()) * math.exp(-(x * x + y * y) / 4000) for y, x in PIXELS]


def transmission(view: int, y: float, x: float) -> float:
    swing = math.cos(2 * math.pi * view / VIEWS)
    depth = 0.0
    for distance, height, radius, attenuation in SPHERES:
        inside = radius**2 - (x - distance * swing) ** 2 - (y - height) ** 2
        depth += 2 * attenuation * math.sqrt(max(inside, 0))
    return math.exp(-depth)


def save(name: str, frames: int, light: Callable[[int, float, float], float]) -> None:
    counts = [
        round(offset + gain * light(frame, y, x) + 40 * (RANDOM.random() - 0.5))
        for frame in range(frames)
        for (y, x), offset, gain in zip(PIXELS, OFFSETS, GAINS, strict=True)
    ]
    header = str({"descr": "<u2", "fortran_order": False, "shape": (frames, HEIGHT, WIDTH)})
    start = b"\x93NUMPY\x01\x00" + struct.pack("<H", 118) + f"{header:<117}\n".encode()
    Path(__file__).with_name(name).write_bytes(start + struct.pack(f"<{len(counts)}H", *counts))


if __name__ == "__main__":
    save("frames.npy", VIEWS, transmission)
    save("dark.npy", 4, lambda *_: 0)
    save("flat.npy", 4, lambda *_: 1)
