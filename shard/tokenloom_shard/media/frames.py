"""Stands in for transformers' video processors, which need torchvision. Frames go through an image processor."""

from pathlib import Path
from typing import Any

import torch
from transformers.image_processing_backends import PilBackend
from transformers.video_processing_utils import VideoProcessorMixin

from tokenloom_shard.media.families import Family

_SETTINGS = {"size", "resample", "image_mean", "image_std", "min_pixels", "max_pixels", "max_image_size"}


class FrameProcessor:
    def __init__(self, folder: Path, family: Family, image_processor: Any) -> None:
        saved, _ = VideoProcessorMixin.get_video_processor_dict(folder)
        settings = image_processor.to_dict() | {name: saved[name] for name in _SETTINGS if saved.get(name)}
        settings |= {"do_image_splitting": False} if family.video == "squares" else {"do_pad": None}
        self._images = (PilBackend if family.video == "resized" else type(image_processor)).from_dict(settings)
        self._layout = family.video
        if family.video == "patches":  # the processor reads these
            self.merge_size, self.temporal_patch_size = self._images.merge_size, self._images.temporal_patch_size

    def __call__(self, videos: Any, video_metadata: Any, **_: Any) -> dict[str, Any]:
        """Of one video."""
        made = [self._images(frame, return_tensors="pt") for frame in videos[0]]
        pixels, about = [one["pixel_values"] for one in made], {"video_metadata": video_metadata}
        if self._layout == "squares":
            return about | {"pixel_values": torch.cat(pixels, 1)}
        if self._layout == "resized":
            return about | {"pixel_values_videos": torch.cat(pixels)[None]}
        # A patch spans several frames. Of an image, it holds as many copies.
        depth, (_, height, width) = self.temporal_patch_size, made[0]["image_grid_thw"][0].tolist()
        pixels += pixels[-1:] * (-len(pixels) % depth)
        stacked = torch.stack([one.view(len(one), 3, depth, -1)[:, :, 0] for one in pixels])
        patches = stacked.unflatten(0, (-1, depth)).permute(0, 2, 3, 1, 4).flatten(2).flatten(0, 1)
        grid = torch.tensor([[len(pixels) // depth, height, width]])
        return about | {"pixel_values_videos": patches, "video_grid_thw": grid}
