from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageOps

from actlab.data.images import read_image


def encoded(image, kind="PNG", **options):
    file = BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_sixteen_bit_grey_is_scaled_not_clipped(kind):
    image = Image.fromarray(np.tile(np.array([0, 256, 32768, 65535], np.uint16), (4, 1)))
    assert read_image(encoded(image, kind), 4)[0].T.tolist() == [[0, 1, 128, 255]] * 3


def test_float_images_must_lie_between_zero_and_one():
    values = np.array([[0, 0.2], [0.6, 1]], np.float32)
    assert read_image(encoded(Image.fromarray(values), "TIFF"), 2)[..., 0].tolist() == [[0, 51], [153, 255]]
    with pytest.raises(ValueError, match="range 0 to 1"):
        read_image(encoded(Image.fromarray(values * 900), "TIFF"), 2)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow(noise, kind, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    file = encoded(Image.fromarray(noise(1)[0]), kind, exif=exif)
    assert np.array_equal(read_image(file, 32), ImageOps.exif_transpose(Image.open(BytesIO(file))))


def test_orientation_six_turns_clockwise():
    exif = Image.Exif()
    exif[274] = 6
    image = Image.fromarray(np.array([[1, 2], [3, 4]], np.uint8))
    assert read_image(encoded(image, exif=exif), 2)[..., 0].tolist() == [[3, 1], [4, 2]]


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        ("1", "PNG"),
        ("L", "PNG"),
        ("LA", "PNG"),
        ("P", "GIF"),
        ("RGBA", "PNG"),
        ("CMYK", "TIFF"),
        ("RGB", "BMP"),
    ],
)
def test_every_mode_gives_the_same_pixels(noise, mode, kind):
    plain = Image.fromarray(noise(1, 50)[0, :20, :, 0] > 127).convert("RGB")
    assert np.array_equal(read_image(encoded(plain.convert(mode), kind), 32), read_image(encoded(plain), 32))


@pytest.mark.parametrize(("ink", "expected"), [(0, [0, 255]), (255, [255, 0])])
def test_a_drawing_that_lives_in_the_alpha_channel_survives(ink, expected):
    image = Image.new("RGBA", (2, 2), (ink, ink, ink, 0))
    image.putpixel((0, 0), (ink, ink, ink, 255))
    assert read_image(encoded(image), 2)[0, :, 0].tolist() == expected


def test_a_large_photo_decoded_in_draft_is_close_to_a_full_decode(noise):
    photo = Image.fromarray(noise(1, 24)[0]).resize((1600, 1200), Image.Resampling.BICUBIC)
    exact = np.asarray(photo.resize((32, 32), Image.Resampling.BILINEAR), int)
    assert np.abs(read_image(encoded(photo, "JPEG", quality=95), 32) - exact).mean() < 1.5
