"""Tiny models with media encoders, files to show them, and what transformers makes of both."""

import ast
import base64
import copy
import importlib.util
import inspect
import io
import json
import types
import wave
from pathlib import Path

import av
import numpy as np
import tokenizers
import torch
from PIL import Image

FPS = 5
TEXT = {"hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT |= {"num_key_value_heads": 2, "head_dim": 16, "vocab_size": 320, "max_position_embeddings": 4096}
TEXT |= {"initializer_range": 0.2, "bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 258}
VISION = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"image_size": 32, "patch_size": 8}
SPECIAL = ["<s>", "</s>", "<pad>", "<image>", "<video>", "<fake_token_around_image>", "<end_of_utterance>", "<boi>"]
SPECIAL += ["<eoi>", "[IMG]", "[IMG_BREAK]", "[IMG_END]", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>"]
SPECIAL += ["<|vision_end|>", "<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>", "<|video|>"]
ID = {token: 256 + index for index, token in enumerate(SPECIAL)}
COLOURS = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.3, 0.4], "resample": 3}
SQUARE, GRIDS = {"height": 32, "width": 32}, {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64]]}


def family(text, vision, processor, images, markers=("<image>",), config=None, options=None, tokens=None, videos=None):
    return locals()


def _smol(name, *markers):
    images = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    return family(
        {"model_type": "llama"}, VISION, name, (name, images), markers, {"scale_factor": 2}, {"image_seq_len": 4}
    )


def _llava(name, images, text, **config):
    images = (images, {"size": {"shortest_edge": 32}, "crop_size": SQUARE} | config)
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return family(
        {"model_type": text}, VISION | {"model_type": "clip_vision_model"}, name, images, config=config, options=options
    )


def _qwen(name, **vision):
    text = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
    images = {"patch_size": 4, "min_pixels": 64, "max_pixels": 4096}
    markers = [f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")]
    ids = {f"{kind}_token_id": ID[f"<|{kind}_pad|>"] for kind in ("image", "video")}
    return family(text, {"depth": 2, "num_heads": 2, "patch_size": 4} | vision, name, ("Qwen2VL", images), markers, ids)


def _qwen3(text, **vision):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    if "layer_types" in text:
        rope |= {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    vision |= {"depth": 3, "hidden_size": 32, "intermediate_size": 40, "out_hidden_size": 64}
    about = _qwen("Qwen3VL", num_position_embeddings=25, **vision)
    images = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 4096}}
    videos = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 8000}}  # the tests' videos have more
    return about | {
        "text": {"num_hidden_layers": 3, "rope_parameters": rope} | text,
        "images": ("Qwen2VL", images),
        "videos": videos,
    }


def _gemma4(name, text, vision, audio):
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    patches = {"patch_size": 2, "pooling_kernel_size": 3}
    tokens = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<image>", "audio_token": "<|AUDIO|>"}
    return family(
        layers | {"sliding_window": 40, "global_head_dim": 24} | text,
        patches | vision,
        name,
        (name, patches | {"max_soft_tokens": 140}),
        ("<image>", "<|video|>"),
        {"audio_config": audio, "video_token_id": ID["<|video|>"], "audio_token_id": ID["<|AUDIO|>"]},
        tokens=tokens | {"boa_token": "<|audio_bos|>", "eoa_token": "<|audio_eos|>"},
        videos=patches | {"max_soft_tokens": 70},
    )


_DEEPSTACK = {"deepstack_visual_indexes": [0, 1]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_HYBRID = {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "linear_num_key_heads": 2}
_HYBRID |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_GEMMA4_VISION = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "head_dim": 16}
_GEMMA4_VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 128}

# By model type. Words after it name a second model of that type.
FAMILIES = {
    "qwen3_vl": _qwen3({}, **_DEEPSTACK),
    "qwen3_vl_moe": _qwen3(_EXPERTS, **_DEEPSTACK),
    "qwen3_5": _qwen3(_HYBRID),
    "qwen3_5_moe": _qwen3(_HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 32}),
    "gemma4": _gemma4(
        "Gemma4",
        {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0, "attention_k_eq_v": True},
        _GEMMA4_VISION | {"standardize": True},
        audio=None,
    ),
    "gemma4 like E2B": _gemma4(
        "Gemma4",
        {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 320, "num_kv_shared_layers": 2},
        _GEMMA4_VISION | {"use_clipped_linears": True},
        audio={"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 32},
    ),
    "gemma4_unified": _gemma4(
        "Gemma4Unified", {}, {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 64}, audio={}
    ),
    "idefics3": _smol("Idefics3", "<image>"),
    "smolvlm": _smol("SmolVLM", "<image>", "<video>"),
    "llava": _llava("Llava", "CLIP", "llama"),
    "llava_next": _llava("LlavaNext", "LlavaNext", "mistral", **GRIDS),
    "llava_onevision": family(
        {"model_type": "qwen2"},
        VISION | {"model_type": "siglip_vision_model"},
        "LlavaOnevision",
        ("LlavaOnevision", {"size": SQUARE} | GRIDS),
        ("<image>", "<video>"),
        GRIDS | {"video_token_id": ID["<video>"]},
        {"num_image_tokens": 16, "vision_feature_select_strategy": "full"},
    ),
    "mistral3": family(
        {"model_type": "mistral"},
        VISION | {"model_type": "pixtral", "image_size": 64, "head_dim": 16},
        "Pixtral",
        ("Pixtral", {"size": {"longest_edge": 64}, "patch_size": {"height": 8, "width": 8}}),
        ["[IMG]"],
        {"image_token_id": ID["[IMG]"]},
        {"patch_size": 8, "spatial_merge_size": 2},
    ),
    "internvl": family(
        {"model_type": "qwen2"},
        VISION,
        "InternVL",
        ("GotOcr2", {"size": SQUARE, "max_patches": 4}),
        ("<image>\n", "<video>\n"),
        options={"image_seq_length": 4},
        tokens={
            "start_image_token": "<boi>",
            "end_image_token": "<eoi>",
            "context_image_token": "<image>",
            "video_token": "<video>",
        },
    ),
    "gemma3": family(
        {"model_type": "gemma3_text", "sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]},
        VISION,
        "Gemma3",
        ("Gemma3", {"size": SQUARE}),
        ["<boi>"],
        {"mm_tokens_per_image": 16},
        {"image_seq_length": 16},
        {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<image>"},
    ),
    "qwen2_vl": _qwen("Qwen2VL", embed_dim=32, hidden_size=64),
    "qwen2_5_vl": _qwen(
        "Qwen2_5_VL",
        hidden_size=32,
        intermediate_size=40,
        out_hidden_size=64,
        window_size=16,
        fullatt_block_indexes=[1],
    ),
    "qwen2_audio": family({"model_type": "qwen2"}, None, "Qwen2Audio", None, ["<|audio_bos|><|AUDIO|><|audio_eos|>"]),
}


def kinds_of(model_type):
    return ["audio"] if "audio" in model_type else ["image", "video"][: len(FAMILIES[model_type]["markers"])]


def save_multimodal(folder, model_type, seed=0):
    """Random weights, a tokenizer of bytes, and a template that takes only lists of parts, as LLaVA's does."""
    import transformers

    about = FAMILIES[model_type]
    if about["vision"]:
        encoder = {"vision_config": dict(about["vision"]), "image_token_id": ID["<image>"]}
        name, settings = about["images"]
        preprocessor = {"image_processor_type": f"{name}ImageProcessor"} | COLOURS | settings
    else:
        sizes = {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 40}
        encoder = {"audio_config": sizes | {"num_mel_bins": 80}, "audio_token_id": ID["<|AUDIO|>"]}
        preprocessor = {"feature_extractor_type": "WhisperFeatureExtractor"}
    given = encoder | (about["config"] or {}) | {"text_config": TEXT | about["text"]}
    config = transformers.AutoConfig.for_model(model_type.split()[0], **copy.deepcopy(given))
    torch.manual_seed(seed)
    model = transformers.AutoModelForMultimodalLM.from_config(config)
    for parameter in model.parameters():  # some start as zeros, or too small to matter
        parameter.data += 0.1 * torch.randn_like(parameter)
    for name, tensor in model.state_dict().items():  # those of Gemma 4 and Qwen 3.5 that would do nothing
        if name.endswith(("put_min", "put_max")):
            tensor.fill_(2 if name.endswith("max") else -2)
        elif name.endswith(("std_bias", "std_scale", "layer_scalar")):
            tensor += 0.2 * torch.randn_like(tensor)
        elif name.endswith("A_log"):
            tensor.uniform_(-4, 1)
    model.save_pretrained(folder)

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({char: id_ for id_, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", ID["<s>"])])
    tokenizer.save(str(folder / "tokenizer.json"))
    markers = json.dumps(dict(zip(kinds_of(model_type), about["markers"], strict=True)))
    template = (
        "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
        "{{ part.text if part.type == 'text' else " + markers + "[part.type] }}{% endfor %}.{% endfor %}A:"
    )
    named = {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "pad_token": "<pad>",
        "extra_special_tokens": about["tokens"] or {},
    }
    for name, content in {
        "tokenizer_config": {"tokenizer_class": "PreTrainedTokenizerFast"} | named,
        "preprocessor_config": preprocessor,
        "processor_config": {"processor_class": f"{about['processor']}Processor"} | (about["options"] or {}),
        "chat_template": {"chat_template": template},
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    if about["videos"]:
        videos = {"video_processor_type": f"{about['processor']}VideoProcessor"} | COLOURS | about["videos"]
        (folder / "video_preprocessor_config.json").write_text(json.dumps(videos))
    return folder


def picture(seed, size=(64, 48)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)).resize(size)


def image_file(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def video_file(frames, format="mov", codec="png", pixels="rgb24", fps=FPS):
    """By default without loss."""
    with av.open(file := io.BytesIO(), "w", format) as container:
        stream = container.add_stream(codec, fps, width=frames[0].width, height=frames[0].height, pix_fmt=pixels)
        for frame in [*map(av.VideoFrame.from_image, frames), None]:
            container.mux(stream.encode(frame))
    return file.getvalue()


def samples(seed, seconds=1.0, rate=16000):
    return (np.sin(np.arange(int(seconds * rate)) / rate * 2 * np.pi * 220 * (1 + seed)) * 2**14).astype("<i2")


def sound_file(values, rate=16000, channels=1):
    with wave.open(file := io.BytesIO(), "w") as sound:
        sound.setparams((channels, 2, rate, 0, "NONE", ""))
        sound.writeframes(values.repeat(channels).tobytes())
    return file.getvalue()


def encoded(data):
    return base64.b64encode(data).decode()


def data_url(data, kind="image"):
    return f"data:{kind}/any;base64,{encoded(data)}"


def part(data, kind="image"):
    return {"type": f"{kind}_url", f"{kind}_url": {"url": data if isinstance(data, str) else data_url(data, kind)}}


def user(*parts):
    return [{"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}]


class PlainVideos:
    """What transformers' video processors, which need torchvision, do with the frames of these tests."""

    merge_size = temporal_patch_size = 2
    num_frames = fps = None

    def __init__(self, model_type):
        self.model_type = model_type

    def __call__(self, videos, video_metadata, **_):
        frames = videos[0] if "qwen" in self.model_type else [frame.resize((32, 32)) for frame in videos[0]]
        pixels = (np.stack(frames) / 255 - COLOURS["image_mean"]) / COLOURS["image_std"]
        pixels, made = torch.tensor(pixels).float().permute(0, 3, 1, 2)[None], {"video_metadata": video_metadata}
        if "qwen" not in self.model_type:
            return made | {"pixel_values" if self.model_type == "smolvlm" else "pixel_values_videos": pixels}
        pixels = torch.cat([pixels, pixels[:, -1:]], 1)[:, : (len(frames) + 1) // 2 * 2]
        patches = pixels.reshape(-1, 2, 3, 6, 2, 4, 8, 2, 4).permute(0, 3, 6, 4, 7, 2, 1, 5, 8)
        grid = torch.tensor([[len(patches), 12, 16]])
        return made | {"pixel_values_videos": patches.reshape(-1, 96), "video_grid_thw": grid}


_NEEDS_TORCHVISION = ("from torchvision", "if is_torchvision")


def _resize(pixels, size, **_):
    """torchvision's bicubic `resize`, done by Pillow."""
    frames = [Image.fromarray(frame.permute(1, 2, 0).numpy()) for frame in pixels.reshape(-1, *pixels.shape[-3:])]
    resized = np.stack([frame.resize(size[::-1], Image.Resampling.BICUBIC) for frame in frames])
    return torch.from_numpy(resized).permute(0, 3, 1, 2).reshape(*pixels.shape[:-2], *size)


def without_torchvision(folder, module_name, class_name):
    """One of transformers' processors for torchvision. Its own code finds the sizes, and makes the patches."""
    from transformers.image_utils import SizeDict

    class Base:
        def __init__(self):
            kind = "video_preprocessor" if "Video" in class_name else "preprocessor"
            vars(self).update(json.loads((folder / f"{kind}_config.json").read_text()))
            self.size = self.size and SizeDict(**self.size)

        def fetch_images(self, images):
            return images

        def resize(self, image, size, **_):
            return _resize(image, (size.height, size.width))

        def rescale_and_normalize(self, pixels, _do_rescale, factor, do_normalize, mean, std):
            mean, std = torch.tensor([mean, std] if do_normalize else [[0], [1]])[:, :, None, None]
            return (pixels * factor - mean) / std

        def __call__(self, items, video_metadata=None, **_):
            from transformers.image_utils import make_flat_list_of_images

            arrays = map(np.stack, items) if video_metadata else map(np.array, make_flat_list_of_images(items))
            pixels = [torch.from_numpy(array).movedim(-1, -3) for array in arrays]
            names = inspect.signature(self._preprocess).parameters.keys() - {"images", "videos", "kwargs"}
            settings = {name: getattr(self, name, None) for name in names} | {"rescale_factor": 1 / 255}
            return {**self._preprocess(pixels, **settings), "video_metadata": video_metadata}

    # The class is read from its source and put on the base above, since its module may not import without torchvision.
    package = f"transformers.models.{module_name.partition('_processing_')[2]}"
    source = ast.parse(Path(importlib.util.find_spec(f"{package}.{module_name}").origin).read_text())
    source.body = [node for node in source.body if not ast.unparse(node).startswith(_NEEDS_TORCHVISION)]
    found = next(node for node in source.body if getattr(node, "name", "") == class_name)
    found.bases, found.decorator_list = [ast.Name("Base", ast.Load())], []
    found.body = [node for node in found.body if getattr(node, "name", "") not in ("__init__", "preprocess")]
    functional = types.SimpleNamespace(resize=_resize, InterpolationMode=int)
    scope = {"__name__": f"{package}.{module_name}", "__package__": package, "Base": Base, "tvF": functional}
    exec(compile(ast.fix_missing_locations(source), module_name, "exec"), scope)
    return scope[class_name]()


def _processor_parts(folder, config):
    import transformers

    if config.model_type.startswith("qwen3"):
        return {"video_processor": without_torchvision(folder, "video_processing_qwen3_vl", "Qwen3VLVideoProcessor")}
    if not config.model_type.startswith("gemma4"):
        return {}
    module, name = config.model_type, FAMILIES[config.model_type]["processor"]
    parts = {
        "video_processor": without_torchvision(folder, f"video_processing_{module}", f"{name}VideoProcessor"),
        "feature_extractor": transformers.FEATURE_EXTRACTOR_MAPPING[type(config)](),
    }
    if module == "gemma4_unified":
        parts["image_processor"] = without_torchvision(folder, f"image_processing_{module}", f"{name}ImageProcessor")
    return parts


class Oracle:
    def __init__(self, folder, videos=None):
        import transformers

        self.model = transformers.AutoModelForMultimodalLM.from_pretrained(folder, dtype=torch.float32)
        base, config = transformers.PROCESSOR_MAPPING[type(self.model.config)], self.model.config
        if config.model_type == "mistral3":
            base = importlib.import_module("tokenloom_shard.media.processors").pixtral_processor()
        lenient = type(
            base.__name__, (base,), {"check_argument_for_proper_class": lambda *_: None, "__repr__": object.__repr__}
        )
        has_video = "video_processor" in base.get_attributes()
        options = {"video_processor": videos or PlainVideos(config.model_type)} if has_video else {}
        self.processor = lenient.from_pretrained(folder, **options | _processor_parts(folder, config))
        self._template = None if videos else self.processor.chat_template  # SmolVLM has its own for videos

    def greedy(self, content, count, **media):
        """The prompt's ids, the new ones, and their logprobs. `content` has texts, and the names of kinds."""
        messages = user(*({"type": one} if one in ("image", "video", "audio") else one for one in content))
        text = self.processor.apply_chat_template(messages, self._template, add_generation_prompt=True)
        inputs = self.processor(text=text, **media, return_tensors="pt")
        inputs.pop("video_metadata", None)
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        if self.model.config.model_type == "gemma4_unified":
            # Only with a static cache does transformers keep its full layers causal, as it always does for gemma4.
            options |= {"cache_implementation": "static", "disable_compile": True}
        output, length = self.model.generate(**inputs, max_new_tokens=count, **options), inputs["input_ids"].shape[1]
        logprobs = torch.cat(output.logits).log_softmax(-1).max(-1).values
        return output.sequences[0, :length].tolist(), output.sequences[0, length:].tolist(), logprobs.tolist()
