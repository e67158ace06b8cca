"""What config.json and a family can say about multi-token prediction heads.

Such a head takes the model's final state at one token and the embedding of the next token. It norms each, projects the
two into one row, and runs that through a layer of its own. The model's LM head then gives the token after the next.
"""

from dataclasses import dataclass, replace

from pydantic import BaseModel


class PredictionConfig(BaseModel):
    """The fields of `ModelConfig` for multi-token prediction heads."""

    # No key of config.json sets this, since checkpoints are often saved without the head that their config counts.
    runs_prediction_head: bool = False


@dataclass(frozen=True)
class PredictionStyle:
    """Where a family keeps its head, if it has one. In a name, `{after_last}` is the number of the model's layers.

    A checkpoint may have several heads, for one token further each. The first serves for all drafts.
    """

    # The prefix of each of its layers, and its type. None stands for that of the model's last layer.
    layers: tuple[tuple[str, str | None], ...] = ()
    embedding_norm: str = ""
    state_norm: str = ""
    projection: str = ""  # its inputs are the embedding, and then the state
    final_norm: str = ""
    blanks_first_embedding: bool = False  # whether a sequence's first row has zeros for its embedding
    feeds_back_normed: bool = True  # whether its own state is taken after the final norm, to guess the next draft from

    @property
    def follows_last_layer(self) -> bool:
        """Whether the files number their heads as further layers of the model."""
        return "{after_last}" in self.projection


QWEN_HEAD = PredictionStyle(
    layers=(("mtp.layers.0", "full_attention"),),
    embedding_norm="mtp.pre_fc_norm_embedding",
    state_norm="mtp.pre_fc_norm_hidden",
    projection="mtp.fc",
    final_norm="mtp.norm",
)
DEEPSEEK_HEAD = PredictionStyle(
    layers=(("layers.{after_last}", None),),
    embedding_norm="layers.{after_last}.enorm",
    state_norm="layers.{after_last}.hnorm",
    projection="layers.{after_last}.eh_proj",
    final_norm="layers.{after_last}.shared_head.norm",
    blanks_first_embedding=True,
)
GLM_HEAD = replace(DEEPSEEK_HEAD, feeds_back_normed=False)
NEMOTRON_HEAD = PredictionStyle(
    layers=(("mtp.layers.0", "full_attention"), ("mtp.layers.1", "moe")),
    embedding_norm="mtp.layers.0.enorm",
    state_norm="mtp.layers.0.hnorm",
    projection="mtp.layers.0.eh_proj",
    final_norm="mtp.layers.1.final_layernorm",
)
