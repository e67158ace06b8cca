"""Images, video and sound, in the files that people have."""

import av
import numpy as np
import pytest
from PIL import Image

from tests.support import media as m
from tokenloom_proto.rules import MEDIA_LIMITS
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.media import decoding

LIMITS = pb.MediaLimits(**MEDIA_LIMITS)


def test_photos_as_people_have_them():
    def read(image, format="PNG", **options):
        return np.asarray(decoding.read_image(m.image_file(image, format, **options), LIMITS), int)

    upright, exif = m.picture(0), Image.Exif()
    grey, clear = upright.convert("L"), upright.convert("RGBA")
    exif[0x0112] = 6  # the camera was turned
    exif[0x0131] = "abc"
    mistyped = exif.tobytes().replace(b"\x01\x31", b"\x01\x1a")  # text where a resolution belongs
    for format, stored, options in [
        ("JPEG", upright.rotate(90, expand=True), {"exif": exif, "quality": 98, "subsampling": 0}),
        ("JPEG", upright.rotate(90, expand=True), {"exif": mistyped, "quality": 98, "subsampling": 0}),
        ("JPEG", upright.convert("CMYK"), {"quality": 98}),
        ("WEBP", upright.rotate(90, expand=True), {"exif": exif, "lossless": True}),
        ("MPO", upright, {"save_all": True, "append_images": [m.picture(1)], "quality": 98, "subsampling": 0}),
        ("TIFF", upright, {}),
    ]:
        assert np.abs(read(stored, format, **options) - upright).mean() < 2, format
    for stored in (grey, Image.fromarray(np.asarray(grey, np.uint16) * 257)):
        assert np.array_equal(read(stored), grey.convert("RGB"))
    clear.paste((0, 0, 0, 0), (0, 0, 64, 10))
    assert (read(clear)[:10] == 255).all() and np.array_equal(read(clear)[10:], np.asarray(upright)[10:])
    assert (read(Image.new("P", (4, 4)), transparency=0) == 255).all()
    assert decoding.read_image(m.image_file(m.picture(0, (2048, 1024))), LIMITS, 512).size == (512, 256)


@pytest.mark.parametrize(
    "how",
    [("mp4", "libx264", "yuv420p"), ("webm", "libvpx", "yuv420p"), ("avi", "mpeg4", "yuv420p"), ("gif", "gif", "gray")],
)
def test_frames_are_evenly_spaced(how):
    data = m.video_file([Image.new("RGB", (64, 48), (8 * index,) * 3) for index in range(30)], *how)
    video = decoding.read_video(data, pb.MediaLimits(**MEDIA_LIMITS | {"max_frames": 4}), 1)
    assert (video.indices, video.num_frames, video.fps) == ([0, 9, 19, 29], 30, m.FPS)
    assert [np.mean(frame) / 8 for frame in video.frames] == pytest.approx(video.indices, abs=0.45)


def test_a_phones_video_is_turned_upright(tmp_path):
    with av.open(tmp_path / "a.mov", "w") as container:
        stream = container.add_stream("png", 1, width=64, height=48, pix_fmt="rgb24")
        stream.set_display_rotation(-90)
        container.mux([*stream.encode(av.VideoFrame.from_image(m.picture(0))), *stream.encode(None)])
    (frame,) = decoding.read_video((tmp_path / "a.mov").read_bytes(), LIMITS, 1).frames
    assert np.array_equal(frame, m.picture(0).transpose(Image.Transpose.ROTATE_270))


def test_sound_is_mixed_and_resampled():
    heard = decoding.read_sound(m.sound_file(m.samples(0, 1, 44100), 44100, 2), LIMITS, 16000, 30)
    assert len(heard) == 16000 and heard[50:-50] == pytest.approx(m.samples(0)[50:-50] / 2**15, abs=2e-3)
    with pytest.raises(ValueError, match="less than"):
        decoding.read_sound(m.sound_file(m.samples(0, 0.01)), LIMITS, 16000, 30)


GREY = np.asarray(m.picture(0).convert("L"))


@pytest.mark.parametrize(
    "samples",
    [GREY.astype("float32") / 255, GREY.astype("float32"), GREY.astype("int32") * 257, GREY.astype("int32")],
    ids=["floats to 1", "floats to 255", "integers to 65535", "integers to 255"],
)
def test_a_tiff_of_wide_samples_is_the_same_picture(samples):
    image = decoding.read_image(m.image_file(Image.fromarray(samples), "TIFF"), LIMITS)
    assert np.array_equal(image.convert("L"), GREY)


@pytest.mark.parametrize(
    "samples", [GREY.astype("float32") - 128, GREY.astype("float32") * np.nan, GREY.astype("int32") * 10**6]
)
def test_a_tiff_on_no_usual_scale_is_refused(samples):
    with pytest.raises(ValueError, match=r"its samples go from .* save it with 8 or 16 bits"):
        decoding.read_image(m.image_file(Image.fromarray(samples), "TIFF"), LIMITS)


def test_the_transparent_grey_of_a_16_bit_png_is_white():
    samples = np.array([[87 * 257, 87 * 257 + 1, 0]], np.uint16)
    image = decoding.read_image(m.image_file(Image.fromarray(samples), "PNG", transparency=87 * 257), LIMITS)
    assert np.asarray(image.convert("L")).tolist() == [[255, 87, 0]]


@pytest.mark.parametrize("format", decoding.IMAGE_FORMATS)
def test_a_truncated_image_is_called_so(format):
    whole = m.image_file(m.picture(0), format)
    for length in (20, len(whole) // 2):
        with pytest.raises(ValueError, match=f"it starts as {format} does, but is truncated"):
            decoding.read_image(whole[:length], LIMITS)
