"""From what a file holds to 8-bit RGB, without losing what there is to see."""

import numpy as np
from PIL import Image, ImageStat

_STRAY_SHARE = 1e-4  # of the pixels at each end, such as a sensor's hot and dead ones
_BRIGHT = 200  # of 255


def eight_bit(pixels: np.ndarray) -> np.ndarray:
    """16-bit values over the range of the bits that they use. A narrow band is stretched."""
    if not (pixels % 257).any():  # 8 bits, widened
        return (pixels // 257).astype(np.uint8)
    low, high = 0, 2 ** max(int(pixels.max()).bit_length(), 8) - 1
    counts = np.bincount(pixels.ravel()).cumsum()
    strays = max(pixels.size * _STRAY_SHARE, 1)
    band = np.searchsorted(counts, [strays, pixels.size - strays - 1], side="right")
    if band[0] >= band[1]:  # the few that stand out are all there is to see
        band = np.array([pixels.min(), pixels.max()])
    if 0 < band[1] - band[0] < high / 4:
        low, high = band.tolist()
    levels = (np.arange(2**16) - low) * (255 / (high - low))
    return np.rint(levels.clip(0, 255)).astype(np.uint8)[pixels]


def opaque(image: Image.Image) -> Image.Image:
    """On white, as in a viewer, or on black if what shows is nearly white itself."""
    image = image.convert("RGBA")
    alpha = image.getchannel("A")
    least, most = alpha.getextrema()
    if least == most:  # some programs leave the channel at zero
        return image.convert("RGB")
    is_bright = ImageStat.Stat(image.convert("L"), alpha).mean[0] > _BRIGHT
    ground = Image.new("RGB", image.size, "black" if is_bright else "white")
    ground.paste(image, mask=alpha)
    return ground
