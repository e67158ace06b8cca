"""Stands in for transformers' video processors, which need torchvision. Frames go through an image processor."""

from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers.image_processing_backends import PilBackend
from transformers.video_processing_utils import VideoProcessorMixin

from tokenloom_shard.media.families import VideoLayout

_VIDEO_SETTINGS = {"size", "resample", "image_mean", "image_std", "min_pixels", "max_pixels", "max_image_size"}
_CHANNELS = 3
# The defaults of the video processors of Qwen3-VL and of Gemma 4.
_TIMED_PATCHES = {"size": {"shortest_edge": 128 * 32 * 32, "longest_edge": 768 * 32 * 32}, "max_video_tokens": 768}
_SMALL_IMAGES = {"max_soft_tokens": 70, "do_normalize": True, "image_mean": [0.0] * 3, "image_std": [1.0] * 3}
_SMALLEST_CAP = 1.05  # of a frame's pixels, as a multiple of the fewest that a video may have


class FrameProcessor:
    """Is called by a model's processor as its video processor would be, but with only one video at a time."""

    def __init__(self, folder: Path, layout: VideoLayout, image_processor: Any, max_tokens: int) -> None:
        """Frames that share a budget of pixels are scaled so that they make at most `max_tokens`."""
        saved, _ = VideoProcessorMixin.get_video_processor_dict(folder)
        saved = {name: value for name, value in saved.items() if value is not None}
        settings = image_processor.to_dict() | {name: saved[name] for name in _VIDEO_SETTINGS if saved.get(name)}
        if layout == "squares":
            settings["do_image_splitting"] = False
        else:
            settings["do_pad"] = None
        if layout == "timed_patches":
            settings["do_resize"] = False
        if layout == "small_images":
            settings |= {name: saved.get(name, default) for name, default in _SMALL_IMAGES.items()}
        processor_class = PilBackend if layout == "resized" else type(image_processor)
        self._images = processor_class.from_dict(settings)
        self._layout = layout
        self._budget: dict[str, Any] = _TIMED_PATCHES | saved
        self._max_tokens = max_tokens
        if layout in ("patches", "timed_patches"):  # the model's processor reads these
            self.merge_size = self._images.merge_size
            self.temporal_patch_size = self._images.temporal_patch_size

    def __call__(self, videos: Any, video_metadata: Any, **_: Any) -> dict[str, Any]:
        images = videos[0]
        if self._layout == "timed_patches":
            size = self._size_within_budget(images)
            images = (image.resize(size, self._images.resample) for image in images)
        frames = [self._images(image, return_tensors="pt") for image in images]
        pixels = [frame["pixel_values"] for frame in frames]
        inputs = {"video_metadata": video_metadata}
        if self._layout == "squares":
            inputs["pixel_values"] = torch.cat(pixels, 1)
        elif self._layout == "resized":
            inputs["pixel_values_videos"] = torch.cat(pixels)[None]
        elif self._layout == "small_images":
            inputs["pixel_values_videos"] = torch.cat(pixels)
            inputs["video_position_ids"] = torch.cat([frame["image_position_ids"] for frame in frames])
            inputs["num_frames_per_video"] = torch.tensor([len(frames)])
            inputs["num_soft_tokens_per_video"] = frames[0]["num_soft_tokens_per_image"]
        else:
            _, height, width = frames[0]["image_grid_thw"][0].tolist()
            patches = _patches_over_time(pixels, self.temporal_patch_size)
            inputs["pixel_values_videos"] = patches.flatten(0, 1)
            inputs["video_grid_thw"] = torch.tensor([[len(patches), height, width]])
        return inputs

    def _size_within_budget(self, frames: list[Image.Image]) -> tuple[int, int]:
        """Give the width and the height at which all frames together have as many pixels as a video may."""
        from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize

        depth = self.temporal_patch_size
        num_frames = max(len(frames), depth)  # a single frame is repeated
        token_side = self._images.patch_size * self.merge_size
        fewest = self._budget["size"]["shortest_edge"]
        most = self._budget["size"]["longest_edge"]
        if self._budget.get("cap_pixels_per_frame"):
            per_frame = min(self._budget["max_video_tokens"] * token_side**2, most // num_frames)
            most = num_frames * max(per_frame, int(fewest * _SMALLEST_CAP))
        most = min(most, self._max_tokens * depth * token_side**2)
        first = frames[0]
        height, width = smart_resize(num_frames, first.height, first.width, depth, token_side, fewest, most)
        return width, height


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
