"""The models whose media are served: those that give their language model nothing but embeddings and positions."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Family:
    kind: Literal["image", "audio"] = "image"
    video: Literal["squares", "resized", "patches"] | None = None  # what its processor makes of frames
    fps: int = 1  # frames taken from each second
    framed: str = "{}"  # around a marker
    is_bidirectional: bool = False


_QWEN_VL = Family(video="patches", fps=2, framed="<|vision_start|>{}<|vision_end|>")

FAMILIES = {
    "gemma3": Family(is_bidirectional=True),
    "idefics3": Family(),
    "internvl": Family(video="resized"),
    "llava": Family(),
    "llava_next": Family(),
    "llava_onevision": Family(video="resized"),
    "mistral3": Family(),
    "qwen2_5_vl": _QWEN_VL,
    "qwen2_audio": Family("audio", framed="<|audio_bos|>{}<|audio_eos|>"),
    "qwen2_vl": _QWEN_VL,
    "smolvlm": Family(video="squares"),
}
