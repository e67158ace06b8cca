"""A model's processor, towers and projector, from transformers.

The model's own forward pass runs on one item, and is stopped where it would enter the language model, which is not
loaded. What it was about to pass in is what our decoder needs.
"""

import copy
import importlib.util
import io
import itertools
import re
import sys
import wave
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from PIL import Image
from torch import Tensor
from transformers.video_utils import VideoMetadata

from tokenloom_proto import rules
from tokenloom_proto.errors import StartupError
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.checkpoint.quantization_config import forget_quantization
from tokenloom_shard.checkpoint.reader import Checkpoint
from tokenloom_shard.media import decoding
from tokenloom_shard.media.families import Family
from tokenloom_shard.media.frames import FrameProcessor

LANGUAGE_TENSORS = ("embed_tokens.", "layers.", "norm.", "lm_head.")  # as `Checkpoint` names them
PHOTO_SIZE = (4032, 3024)  # what phones take
_LANGUAGE_MODULES = re.compile("language_model|text_model|lm_head")


class _Entered(Exception):
    """Holds the language model's arguments."""


class Towers:
    def __init__(self, folder: Path, family: Family, device: torch.device, dtype: torch.dtype) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.family, self._device, self._dtype = family, device, dtype
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        self._processor = _load_processor(folder, config, family)
        self._model = _load_model(folder, config, dtype).to(device)
        names = [f"{kind}_token_id" for kind in ("image", "video", "audio")]
        self._placeholders = torch.tensor([id_ for name in names if (id_ := getattr(config, name, None)) is not None])
        kinds = [family.kind, *["video"] * bool(family.video)]
        usable = [kind for kind in kinds if kind == "image" or importlib.util.find_spec("av")]
        markers = {kind: getattr(self._processor, f"{kind}_token") for kind in usable}
        self.modalities = {kind: pb.Modality(marker=m, framed=family.framed.format(m)) for kind, m in markers.items()}
        self.refusal = "" if usable == kinds else f"{kinds[-1]} needs `pip install tokenloom[media]`"

    def large_item(self) -> pb.EncodeRequest:
        """Give a blank photo, or as long a silence as the model takes."""
        file = io.BytesIO()
        if self.family.kind == "image":
            Image.new("RGB", PHOTO_SIZE).save(file, "JPEG")
        else:
            features = self._processor.feature_extractor
            with wave.open(file, "wb") as sound:
                sound.setparams((1, 2, features.sampling_rate, 0, "NONE", ""))
                sound.writeframes(bytes(2 * features.sampling_rate * features.chunk_length))
        return pb.EncodeRequest(kind=self.family.kind, data=file.getvalue(), limits=rules.MEDIA_LIMITS)

    def prepare(self, request: pb.EncodeRequest) -> tuple[pb.EncodeResponse, dict[str, Tensor]]:
        """The response without its embeddings, and what to compute those from."""
        marker = self.modalities[request.kind].marker
        inputs = self._processor(
            text=[marker],
            **self._decode(request),
            add_special_tokens=False,
            return_text_replacement_offsets=True,
            return_tensors="pt",
        )
        text, ids = inputs.pop("text_replacement_offsets")[0][0]["replacement"], inputs["input_ids"]
        found = ids[torch.isin(ids, self._placeholders)]
        return pb.EncodeResponse(text=text, placeholder_id=int(found[0]), num_placeholders=len(found)), dict(inputs)

    @torch.inference_mode()
    def embed(self, inputs: Mapping[str, Tensor], placeholder_id: int) -> list[pb.Embeddings]:
        moved = {name: value.to(self._device) for name, value in inputs.items()}
        for name, value in moved.items():
            if value.is_floating_point() and value.dim() > 1:  # not a video's seconds
                moved[name] = value.to(self._dtype)
        try:
            self._model(**moved, use_cache=False)
        except _Entered as entered:
            rows, places = entered.args[0]["inputs_embeds"][0].float().cpu(), entered.args[0].get("position_ids")
        spans, end, count = [], 0, 0
        for id_, run in itertools.groupby(inputs["input_ids"][0].tolist()):
            start, end = end, end + len(list(run))
            if id_ == placeholder_id:
                if not rows[start:end].isfinite().all():
                    raise ValueError("the model's tower gives values that are not finite")
                span = pb.Embeddings(start=count, values=rows[start:end].numpy().astype("<f4").tobytes())
                span.bidirectional = self.family.is_bidirectional
                if places is not None and places.dim() == 3:  # [time, height and width; 1; tokens]
                    span.offsets.extend((places[-3:, 0, start:end] - places[-3, 0, start]).T.flatten().tolist())
                spans.append(span)
                count += end - start
        return spans

    def _decode(self, request: pb.EncodeRequest) -> dict[str, Any]:
        data, limits = request.data, request.limits
        if request.kind == "image":
            return {"images": [decoding.read_image(data, limits, request.shrink_to)]}
        if request.kind == "audio":
            rate, longest_s = (features := self._processor.feature_extractor).sampling_rate, features.chunk_length
            return {"audio": [decoding.read_sound(data, limits, rate, longest_s)], "sampling_rate": rate}
        video = decoding.read_video(data, limits, self.family.fps)
        duration_s = video.num_frames / video.fps
        about = VideoMetadata(video.num_frames, video.fps, duration=duration_s, frames_indices=video.indices)
        return {"videos": [video.frames], "video_metadata": [about]}


def pixtral_processor() -> Any:
    """Its module takes one function from a module that needs torchvision. The twin for Pillow has the same."""
    package = "transformers.models.pixtral"
    twin = importlib.import_module(f"{package}.image_processing_pil_pixtral")
    sys.modules.setdefault(f"{package}.image_processing_pixtral", twin)
    return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor


def _load_processor(folder: Path, config: Any, family: Family) -> Any:
    """With Pillow, whether or not torchvision is there."""
    base = transformers.PROCESSOR_MAPPING[type(config)]
    if family.kind == "audio":
        return base.from_pretrained(folder, trust_remote_code=False)
    if config.vision_config.model_type == "pixtral":
        base = pixtral_processor()
    try:
        images = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
    except ValueError:  # the files name a class that transformers has dropped, such as Qwen2_5_VLImageProcessor
        images = transformers.IMAGE_PROCESSOR_MAPPING[type(config)]["pil"].from_pretrained(folder)
    frames = {"video_processor": FrameProcessor(folder, family, images)} if family.video else {}
    unchecked = {"check_argument_for_proper_class": lambda *_: None, "__repr__": object.__repr__}  # for the stand-in
    lenient: Any = type(base.__name__, (base,), unchecked)
    return lenient.from_pretrained(folder, image_processor=images, **frames, trust_remote_code=False)


def _load_model(folder: Path, config: Any, dtype: torch.dtype) -> Any:
    def stop(_module: object, _arguments: object, named: dict[str, Any]) -> NoReturn:
        raise _Entered(named)

    def embed_tokens(ids: Tensor) -> Tensor:
        """Not zeros, so that a placeholder which the model leaves alone is noticed."""
        return ids.new_full((*ids.shape, text.hidden_size), torch.nan, dtype=dtype)

    text = (config := copy.deepcopy(config)).get_text_config()
    text.num_hidden_layers, text.layer_types, text.vocab_size, text.pad_token_id = 0, [], 1, None
    config._attn_implementation = None  # config.json could name code on the Hub
    forget_quantization(config)
    tensors = Checkpoint(folder).state_dict(lambda name: not name.startswith(LANGUAGE_TENSORS))
    whole, report = transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING[type(config)].from_pretrained(
        None, config=config, state_dict=tensors, dtype=dtype, use_kernels=False, output_loading_info=True
    )
    if missing := [name for name in report["missing_keys"] if not _LANGUAGE_MODULES.search(name)]:
        raise StartupError(f"the checkpoint has no tensor {min(missing)}")
    whole.get_input_embeddings().forward = embed_tokens
    whole.base_model.get_decoder().register_forward_pre_hook(stop, with_kwargs=True)
    return whole.base_model
