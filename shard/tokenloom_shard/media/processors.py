"""Loads a model's processor from transformers so that it uses Pillow, whether or not torchvision is there."""

import importlib
import sys
from pathlib import Path
from typing import Any

import transformers

from tokenloom_proto.transport import MAX_MEDIA_EMBEDDING_BYTES
from tokenloom_shard.media.families import MediaFamily
from tokenloom_shard.media.frames import FrameProcessor

FLOAT_BYTES = 4


def load_processor(folder: Path, config: Any, family: MediaFamily) -> Any:
    base = transformers.PROCESSOR_MAPPING[type(config)]
    if family.kind == "audio":
        return base.from_pretrained(folder, trust_remote_code=False)
    if config.vision_config is None:
        raise ValueError("the checkpoint has no vision encoder")
    if config.vision_config.model_type == "pixtral":
        base = pixtral_processor()

    images = _load_image_processor(folder, config)
    max_tokens = _most_tokens_in_prompt(config)
    if family.video == "timed_patches":  # with its deepstack, one photo could be more than a prompt may hold
        token_pixels = (images.patch_size * images.merge_size) ** 2
        images.size.longest_edge = min(images.size.longest_edge, max_tokens * token_pixels)
    parts = {"image_processor": images}
    if family.video:
        parts["video_processor"] = FrameProcessor(folder, family.video, images, max_tokens)
    if "feature_extractor" in base.get_attributes():  # it is for audio, and so need not be among the files
        parts["feature_extractor"] = transformers.FEATURE_EXTRACTOR_MAPPING[type(config)]()
    # A subclass without these two methods accepts our `FrameProcessor`, which is none of transformers' classes.
    unchecked = {"check_argument_for_proper_class": lambda *_: None, "__repr__": object.__repr__}
    lenient: Any = type(base.__name__, (base,), unchecked)
    return lenient.from_pretrained(folder, **parts, trust_remote_code=False)


def pixtral_processor() -> Any:
    """Import Pixtral's processor class without torchvision.

    Its module takes one function from a module that needs torchvision. The module for Pillow has the same function.
    """
    package = "transformers.models.pixtral"
    for_pillow = importlib.import_module(f"{package}.image_processing_pil_pixtral")
    sys.modules.setdefault(f"{package}.image_processing_pixtral", for_pillow)
    return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor


def _load_image_processor(folder: Path, config: Any) -> Any:
    if config.model_type == "gemma4_unified":
        return _unified_image_processor(folder)
    try:
        return transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
    except ValueError:  # the files name a class that transformers has dropped, such as Qwen2_5_VLImageProcessor
        return transformers.IMAGE_PROCESSOR_MAPPING[type(config)]["pil"].from_pretrained(folder)


def _unified_image_processor(folder: Path) -> Any:
    """Give the image processor of `gemma4_unified`, which transformers has only for torchvision.

    It joins each square of patches that Gemma 4 would pool. So it is Gemma 4's, with larger patches and no pooling.
    """
    images = transformers.Gemma4ImageProcessorPil.from_pretrained(folder)
    images.patch_size *= images.pooling_kernel_size
    images.pooling_kernel_size = 1
    return images


def _most_tokens_in_prompt(config: Any) -> int:
    """Give the number of tokens whose embeddings one prompt can carry."""
    num_vectors = 1 + len(getattr(config.vision_config, "deepstack_visual_indexes", ()))
    token_bytes: int = FLOAT_BYTES * num_vectors * config.get_text_config().hidden_size
    return MAX_MEDIA_EMBEDDING_BYTES // token_bytes
