"""How large an image may be."""

from PIL import Image

MAX_PIXELS = 256_000_000  # phones give up to 200 million

# Pillow's default would refuse those photos. A limit that the program has chosen stands.
if Image.MAX_IMAGE_PIXELS == 2**30 // 4 // 3:
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS
