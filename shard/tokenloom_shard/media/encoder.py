"""A model's processor, vision or audio encoder, and projector, all from transformers.

The model's own forward pass runs on one item, and is stopped where it would enter the language model, which is not
loaded. What it was about to pass in is what our decoder needs.
"""

import copy
import importlib.util
import io
import itertools
import re
import wave
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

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
from tokenloom_shard.media.families import MediaFamily
from tokenloom_shard.media.processors import load_processor

# As `Checkpoint` names them.
LANGUAGE_TENSORS = ("embed_tokens.", "embed_tokens_per_layer.", "per_layer_", "layers.", "norm.", "lm_head.", "mtp.")
PHOTO_SIZE = (4032, 3024)  # what phones take
SAMPLE_BYTES = 2
_LANGUAGE_MODULES = re.compile("language_model|text_model|lm_head")


class _LanguageInputs(NamedTuple):
    """What the language model would be given for an item's text."""

    rows: Tensor  # [tokens, hidden size]
    position_ids: Tensor | None
    deepstack: Tensor  # [placeholders, layers * hidden size]: what the first layers add to their rows, if anything


class _ReachedLanguageModel(Exception):
    """Ends a forward pass, and carries what the language model was about to be given."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.embeddings: Tensor = arguments["inputs_embeds"]  # [1, tokens, hidden size]
        self.position_ids: Tensor | None = arguments.get("position_ids")
        self.deepstack: list[Tensor] = arguments.get("deepstack_visual_embeds") or []  # for each layer


class MediaEncoder:
    """Turns one file into the text that stands for it in a prompt (`prepare`), and then into embeddings (`embed`).

    It keeps nothing between calls, so an item's result depends on that item alone.
    """

    def __init__(self, folder: Path, family: MediaFamily, device: torch.device, dtype: torch.dtype) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.family = family
        self._device = device
        self._dtype = dtype
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        self._processor = load_processor(folder, config, family)
        reads_both_ways = getattr(config.get_text_config(), "use_bidirectional_attention", None) == "vision"
        self._is_bidirectional = family.is_bidirectional or reads_both_ways
        self._model = _load_model(folder, config, family, dtype).to(device)
        ids = [getattr(config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")]
        self._placeholder_ids = torch.tensor([id_ for id_ in ids if id_ is not None])

        self.modalities: dict[str, pb.Modality] = {}
        refusals = []
        for kind in family.kinds:
            if kind == "image" or importlib.util.find_spec("av"):
                marker = getattr(self._processor, f"{kind}_token")
                self.modalities[kind] = pb.Modality(
                    marker=marker,
                    framed=family.framed.format(marker),
                    replaces_framed=kind == "video" and family.video == "timed_patches",
                )
            else:
                refusals.append(f"{kind} needs `pip install tokenloom[media]`")
        if family.kind != "audio" and getattr(config, "audio_config", None):
            refusals.append(f"the audio encoder of model type {config.model_type!r} is not supported")
        self.refusal = "; ".join(refusals)  # why a kind that the model takes is not among `modalities`

    def large_item(self) -> pb.EncodeRequest:
        """Give a blank photo, or as long a silence as the model takes."""
        file = io.BytesIO()
        if self.family.kind == "image":
            Image.new("RGB", PHOTO_SIZE).save(file, "JPEG")
        else:
            features = self._processor.feature_extractor
            with wave.open(file, "wb") as sound:
                sound.setnchannels(1)
                sound.setsampwidth(SAMPLE_BYTES)
                sound.setframerate(features.sampling_rate)
                sound.writeframes(bytes(SAMPLE_BYTES * features.sampling_rate * features.chunk_length))
        return pb.EncodeRequest(kind=self.family.kind, data=file.getvalue(), limits=rules.MEDIA_LIMITS)

    def weights(self) -> list[Tensor]:
        return list(self._model.parameters())

    def prepare(self, request: pb.EncodeRequest) -> tuple[pb.EncodeResponse, dict[str, Tensor]]:
        """Decode and process the file. Give the response without its embeddings, and the inputs for `embed`."""
        marker = self.modalities[request.kind].marker
        inputs = self._processor(
            text=[marker],
            **self._decode(request),
            add_special_tokens=False,
            return_text_replacement_offsets=True,
            return_tensors="pt",
        )
        text = inputs.pop("text_replacement_offsets")[0][0]["replacement"]
        ids = inputs["input_ids"]
        placeholders = ids[torch.isin(ids, self._placeholder_ids)]
        response = pb.EncodeResponse(text=text, placeholder_id=int(placeholders[0]), num_placeholders=len(placeholders))
        return response, dict(inputs)

    @torch.inference_mode()
    def embed(self, inputs: Mapping[str, Tensor], placeholder_id: int) -> list[pb.Embeddings]:
        """Give the embeddings of each run of placeholders. A span's `start` counts only placeholders."""
        rows, position_ids, deepstack = self._run_up_to_language_model(inputs)
        spans = []
        num_placeholders = 0
        for start, end in _runs_of(placeholder_id, inputs["input_ids"][0].tolist()):
            span = pb.Embeddings(
                start=num_placeholders,
                values=_as_bytes(rows[start:end]),
                deepstack=_as_bytes(deepstack[num_placeholders : num_placeholders + end - start]),
                bidirectional=self._is_bidirectional,
            )
            if position_ids is not None and position_ids.dim() == 3:  # [axes, 1, tokens]
                positions = position_ids[-3:, 0, start:end]  # the last three axes are time, height and width
                offsets = positions - positions[0, 0]
                span.offsets.extend(offsets.T.flatten().tolist())
            spans.append(span)
            num_placeholders += end - start
        return spans

    def _run_up_to_language_model(self, inputs: Mapping[str, Tensor]) -> _LanguageInputs:
        moved = {name: value.to(self._device) for name, value in inputs.items()}
        for name, value in moved.items():
            if value.is_floating_point() and value.dim() > 1:  # not a video's seconds
                moved[name] = value.to(self._dtype)
        try:
            self._model(**moved, use_cache=False)
        except _ReachedLanguageModel as reached:
            deepstack = torch.cat(reached.deepstack, 1) if reached.deepstack else torch.empty(0, 0)
            return _LanguageInputs(reached.embeddings[0].float().cpu(), reached.position_ids, deepstack.float().cpu())
        raise AssertionError("the forward pass never entered the language model")

    def _decode(self, request: pb.EncodeRequest) -> dict[str, Any]:
        """Give the file's content as the processor's keyword arguments."""
        if request.kind == "image":
            return {"images": [decoding.read_image(request.data, request.limits, request.shrink_to)]}
        if request.kind == "audio":
            features = self._processor.feature_extractor
            rate = features.sampling_rate
            sound = decoding.read_sound(request.data, request.limits, rate, longest_s=features.chunk_length)
            return {"audio": [sound], "sampling_rate": rate}
        video = decoding.read_video(request.data, request.limits, self.family.fps)
        duration_s = video.num_frames / video.fps
        metadata = VideoMetadata(video.num_frames, video.fps, duration=duration_s, frames_indices=video.indices)
        return {"videos": [video.frames], "video_metadata": [metadata]}


def _as_bytes(rows: Tensor) -> bytes:
    if not rows.isfinite().all():
        raise ValueError("the model's tower gives values that are not finite")
    return rows.numpy().astype("<f4").tobytes()


def _runs_of(wanted_id: int, ids: list[int]) -> Iterator[tuple[int, int]]:
    """Give the start and the end of each run of one id."""
    start = 0
    for id_, run in itertools.groupby(ids):
        end = start + len(list(run))
        if id_ == wanted_id:
            yield start, end
        start = end


def _load_model(folder: Path, config: Any, family: MediaFamily, dtype: torch.dtype) -> Any:
    """Load the model with an empty language model, whose forward pass raises `_ReachedLanguageModel`."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    text.num_hidden_layers = 0
    text.layer_types = []
    text.vocab_size = 1
    text.pad_token_id = 0
    text.hidden_size_per_layer_input = 0
    text.num_kv_shared_layers = 0
    if family.kind != "audio":
        config.audio_config = None
    config._attn_implementation = None  # config.json could name code on the Hub
    forget_quantization(config)
    tensors = Checkpoint(folder).state_dict(lambda name: not name.startswith(LANGUAGE_TENSORS))
    model, report = transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING[type(config)].from_pretrained(
        None, config=config, state_dict=tensors, dtype=dtype, use_kernels=False, output_loading_info=True
    )
    if missing := [name for name in report["missing_keys"] if not _LANGUAGE_MODULES.search(name)]:
        raise StartupError(f"the checkpoint has no tensor {min(missing)}")

    def embed_tokens(ids: Tensor) -> Tensor:
        """Give NaN and not zeros, so that a placeholder which the model leaves alone is noticed."""
        return ids.new_full((*ids.shape, text.hidden_size), torch.nan, dtype=dtype)

    def stop(_module: object, _arguments: object, named: dict[str, Any]) -> NoReturn:
        raise _ReachedLanguageModel(named)

    model.get_input_embeddings().forward = embed_tokens
    model.base_model.get_decoder().register_forward_pre_hook(stop, with_kwargs=True)
    return model.base_model
