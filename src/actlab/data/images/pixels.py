"""From image files, in any mode and size, to upright square RGB pixels."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from io import BytesIO
from itertools import batched
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from actlab.common.wording import plural
from actlab.data.messages import progress
from actlab.errors import UsageError

SUFFIXES = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"),
    "PNG": (".png",),
    "WEBP": (".webp",),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "TIFF": (".tif", ".tiff"),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm"),
    "JPEG2000": (".jp2",),
    "AVIF": (".avif",),
}
# By EXIF orientation. `ImageOps.exif_transpose` also rewrites the EXIF data, and fails where that is damaged.
_TURNS = "FLIP_LEFT_RIGHT ROTATE_180 FLIP_TOP_BOTTOM TRANSPOSE ROTATE_270 TRANSVERSE ROTATE_90"
_UPRIGHT = {orientation: Image.Transpose[turn] for orientation, turn in enumerate(_TURNS.split(), 2)}
_FILES_AT_ONCE = 256
# Below this, a file's time goes to Python rather than to the decoder, and threads only fight for the GIL.
_THREADED_FILE_BYTES = 8192


def read_image(file: str | Path | bytes, size: int) -> NDArray[np.uint8]:
    """One image file, or its bytes, as (size, size, 3) pixels: the same as a data set would hold."""
    with Image.open(BytesIO(file) if isinstance(file, bytes) else file, formats=_formats()) as image:
        # A JPEG can skip detail as it decodes. Twice the size leaves the resampling enough to work on.
        image.draft(None, (2 * size, 2 * size))
        image.load()
        turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
        return to_pixels(image if turn is None else image.transpose(turn), size)


def to_pixels(image: Image.Image, size: int) -> NDArray[np.uint8]:
    """The whole image, squeezed into a square: a crop could cut off what the label is about."""
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(image)
    if image.has_transparency_data:
        image = _opaque(image.convert("RGBA"))
    if image.mode not in ("RGB", "L"):
        image = image.convert("RGB")
    if image.size != (size, size):
        image = image.resize((size, size), Image.Resampling.BILINEAR)
    if image.mode != "RGB":
        image = image.convert("RGB")
    return np.frombuffer(image.tobytes(), np.uint8).reshape(size, size, 3)


def read_images(files: Iterable[tuple[str, Callable[[], bytes]]], count: int, size: int) -> NDArray[np.uint8]:
    """Decodes `count` files, each a name and a function that reads it. One error names all damaged ones."""
    pixels = np.empty((count, size, size, 3), np.uint8)
    faults: list[str] = []

    def decode(job: tuple[int, tuple[str, Callable[[], bytes]]]) -> int:
        row, (name, read) = job
        try:
            pixels[row] = read_image(content := read(), size)
            return len(content)
        except UnidentifiedImageError:
            faults.append(f"{name!r}: not an image in a known format")
        except Exception as error:  # Pillow's decoders raise many kinds on damaged input.
            faults.append(f"{name!r}: {error}")
        return 0

    with (
        progress("Reading images", count) as advance,
        ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool,
    ):
        for batch in batched(enumerate(files), _FILES_AT_ONCE):
            large = decode(batch[0]) > _THREADED_FILE_BYTES
            list((pool.map if large else map)(decode, batch[1:]))
            advance(len(batch))
    if faults:
        shown = "".join(f"\n  {fault}" for fault in sorted(faults)[:10])
        more = f"\n  and {len(faults) - 10:,} more" if len(faults) > 10 else ""
        raise UsageError(f"Cannot read {plural(len(faults), 'image')}. Replace or remove:{shown}{more}")
    return pixels


def resized(images: NDArray[np.uint8], size: int) -> NDArray[np.uint8]:
    """(count, height, width, 1 to 4 channels), in any memory order, as a new array of square RGB images."""
    count, height, width, channels = images.shape
    pixels = np.empty((count, size, size, 3), np.uint8)
    if (height, width) != (size, size) or channels in (2, 4):
        for row, image in enumerate(images):
            pixels[row] = to_pixels(Image.fromarray(image[..., 0] if channels == 1 else image), size)
    elif images.flags.c_contiguous and channels == 3:
        pixels[:] = images
    else:
        # Several times quicker than one transposing copy, whose inner loop would be three bytes long.
        for channel in range(3):
            pixels[..., channel] = images[..., channel % channels]
    return pixels


@cache
def _formats() -> tuple[str, ...]:
    """Formats are told by content, among these alone: Pillow would hand PostScript to Ghostscript."""
    Image.init()
    return tuple(name for name in SUFFIXES if name in Image.OPEN)


def _eight_bit(image: Image.Image) -> Image.Image:
    """Deep grey, scaled down. Pillow's own conversion would clip it at 255."""
    values = np.asarray(image)
    most = 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= most:
        raise ValueError(f"its values leave the range 0 to {most}; save it with 8 or 16 bits")
    return Image.fromarray((np.rint(values * 255) if image.mode == "F" else values >> 8).astype(np.uint8))


def _opaque(image: Image.Image) -> Image.Image:
    """On white, as a viewer shows it; on black if white would swallow the whole picture."""
    for colour in ("white", "black"):
        flat = Image.new("RGB", image.size, colour)
        flat.paste(image, mask=image)
        if flat.getextrema() != ((255, 255),) * 3 or not image.getbbox():
            break
    return flat
