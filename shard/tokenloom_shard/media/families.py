"""The models whose media are served: those that give their language model nothing but embeddings and positions."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class MediaFamily:
    """Says what media one type of model takes, and where it differs from the plainest."""

    kind: Literal["image", "audio"] = "image"
    video: Literal["squares", "resized", "patches"] | None = None  # what its processor makes of frames, if it takes any
    fps: int = 1  # frames taken from each second
    framed: str = "{}"  # a marker, with the tokens that the model expects around it
    is_bidirectional: bool = False  # an image's tokens also see the later ones of that image

    @property
    def kinds(self) -> list[str]:
        return [self.kind, "video"] if self.video else [self.kind]

    @property
    def is_placed_as_text(self) -> bool:
        """Whether its embeddings get ordinary positions and causal attention, as a fallback model needs."""
        return not self.is_bidirectional and self.video != "patches"


_QWEN_VL = MediaFamily(video="patches", fps=2, framed="<|vision_start|>{}<|vision_end|>")

FAMILIES = {
    "gemma3": MediaFamily(is_bidirectional=True),
    "idefics3": MediaFamily(),
    "internvl": MediaFamily(video="resized"),
    "llava": MediaFamily(),
    "llava_next": MediaFamily(),
    "llava_onevision": MediaFamily(video="resized"),
    "mistral3": MediaFamily(),
    "qwen2_5_vl": _QWEN_VL,
    "qwen2_audio": MediaFamily(kind="audio", framed="<|audio_bos|>{}<|audio_eos|>"),
    "qwen2_vl": _QWEN_VL,
    "smolvlm": MediaFamily(video="squares"),
}
