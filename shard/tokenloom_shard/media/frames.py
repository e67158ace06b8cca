"""Stands in for transformers' video processors, which need torchvision. Frames go through an image processor."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.image_processing_backends import PilBackend
from transformers.video_processing_utils import VideoProcessorMixin

from tokenloom_shard.media.families import MediaFamily

_VIDEO_SETTINGS = {"size", "resample", "image_mean", "image_std", "min_pixels", "max_pixels", "max_image_size"}
_CHANNELS = 3


class FrameProcessor:
    """Is called by a model's processor as its video processor would be, but with only one video at a time."""

    def __init__(self, folder: Path, family: MediaFamily, image_processor: Any) -> None:
        saved, _ = VideoProcessorMixin.get_video_processor_dict(folder)
        settings = image_processor.to_dict() | {name: saved[name] for name in _VIDEO_SETTINGS if saved.get(name)}
        if family.video == "squares":
            settings["do_image_splitting"] = False
        else:
            settings["do_pad"] = None
        processor_class = PilBackend if family.video == "resized" else type(image_processor)
        self._images = processor_class.from_dict(settings)
        self._layout = family.video
        if family.video == "patches":  # the model's processor reads these
            self.merge_size = self._images.merge_size
            self.temporal_patch_size = self._images.temporal_patch_size

    def __call__(self, videos: Any, video_metadata: Any, **_: Any) -> dict[str, Any]:
        frames = [self._images(frame, return_tensors="pt") for frame in videos[0]]
        pixels = [frame["pixel_values"] for frame in frames]
        inputs = {"video_metadata": video_metadata}
        if self._layout == "squares":
            inputs["pixel_values"] = torch.cat(pixels, 1)
        elif self._layout == "resized":
            inputs["pixel_values_videos"] = torch.cat(pixels)[None]
        else:
            _, height, width = frames[0]["image_grid_thw"][0].tolist()
            patches = _patches_over_time(pixels, self.temporal_patch_size)
            inputs["pixel_values_videos"] = patches.flatten(0, 1)
            inputs["video_grid_thw"] = torch.tensor([[len(patches), height, width]])
        return inputs


def _patches_over_time(frames: list[Tensor], depth: int) -> Tensor:
    """Join the patches of each `depth` frames, into [groups of frames, patches, values].

    A video's patch spans `depth` frames. The image processor has filled each with as many copies of its one frame.
    """
    missing = -len(frames) % depth
    frames = frames + [frames[-1]] * missing
    first_copies = [frame.view(len(frame), _CHANNELS, depth, -1)[:, :, 0] for frame in frames]
    # [groups, depth, patches, channels, pixels]
    grouped: Tensor = torch.stack(first_copies).unflatten(0, (-1, depth))
    return grouped.permute(0, 2, 3, 1, 4).flatten(2)
