"""A model's rotary position embeddings, from any of the spellings that config.json has had for them."""

from typing import Literal

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from tokenloom_shard.checkpoint.family import Values

NUM_AXES = 3  # an image's tokens are placed in time, height and width


class Rope(BaseModel, extra="forbid"):
    """The `rope_parameters` of transformers, for one type of layer. model/rotary.py makes a table of them."""

    # "dynamic" changes nothing within max_position_embeddings, and "mrope" is the old way to announce its sections.
    rope_type: Literal["default", "dynamic", "mrope", "linear", "llama3", "yarn", "longrope", "proportional"] = (
        "default"
    )
    rope_theta: PositiveFloat = 10000
    partial_rotary_factor: float = Field(1, gt=0, le=1)
    original_max_position_embeddings: PositiveInt
    factor: float | None = Field(None, gt=0, allow_inf_nan=False)
    attention_factor: PositiveFloat | None = None
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    mscale: float = 0
    mscale_all_dim: float = 0
    truncate: bool = True
    finetuned: bool = True  # of no effect
    short_factor: list[PositiveFloat] = []
    long_factor: list[PositiveFloat] = []
    mrope_section: list[PositiveInt] = []
    mrope_interleaved: bool = False  # whether the axes take turns, rather than a section each
    llama_4_scaling_beta: float = 0  # how fast queries grow with their position
    max_position_embeddings: int = 0  # of no effect: Ministral 3 repeats it here

    @property
    def stretched_context(self) -> int | None:
        """The context that a linear or yarn rope reaches by its factor. Other ropes give None."""
        if self.rope_type in ("linear", "yarn") and self.factor:
            return int(self.factor * self.original_max_position_embeddings)
        return None

    def rotated_dims(self, head_dim: int) -> int:
        dims = int(head_dim * self.partial_rotary_factor)
        return dims - dims % 2 if self.rope_type == "proportional" else dims

    def check_fits(self, head_dim: int) -> None:
        pairs = self.rotated_dims(head_dim) / 2
        counts = [int(pairs)]
        if self.mrope_interleaved:
            if len(self.mrope_section) != NUM_AXES:
                raise ValueError(f"an interleaved mrope_section must have {NUM_AXES} entries")
        elif self.mrope_section:
            counts.append(sum(self.mrope_section))
        if self.rope_type == "longrope":
            counts += [len(self.short_factor), len(self.long_factor)]
        if any(count != pairs for count in counts):
            raise ValueError(f"the rope's dimensions, factors and sections must all make {pairs:g} whole pairs")


def rope_values(values: Values, layer_type: str) -> Values:
    """Give the fields of `Rope` for one type of layer, from the values of the whole config."""
    rope = {key: value for key, value in _gather(values, layer_type).items() if value is not None}
    old_type = rope.pop("type", "default")
    rope.setdefault("rope_type", old_type)
    if values["model_type"] == "phi3" and rope["rope_type"] in ("su", "yarn"):
        rope["rope_type"] = "longrope"
    original = "original_max_position_embeddings"
    rope[original] = values.get(original) or rope.get(original) or values.get("max_position_embeddings")
    return rope


def _gather(values: Values, layer_type: str) -> Values:
    """transformers 5 writes rope_parameters; earlier versions spread them over the top level and rope_scaling."""
    parameters: Values = values.get("rope_parameters", {})
    scaling: Values = values.get("rope_scaling") or {}
    top_level_keys = ["rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"]
    rope = {key: values[key] for key in top_level_keys if key in values}

    is_by_layer_type = "rope_local_base_freq" in values or any(isinstance(each, dict) for each in parameters.values())
    if not is_by_layer_type:
        rope |= {key: value for key, value in parameters.items() if key == "rope_theta"}
        return rope | (scaling or parameters)
    own_parameters: Values = parameters.get(layer_type) or {}
    if layer_type != "sliding_attention":
        return rope | own_parameters | scaling
    if "rope_local_base_freq" in values:
        rope["rope_theta"] = values["rope_local_base_freq"]
    return rope | own_parameters
