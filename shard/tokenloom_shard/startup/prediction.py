"""Decides whether a start runs its checkpoint's prediction head."""

from tokenloom_shard.checkpoint.config import FallbackConfig, ModelConfig
from tokenloom_shard.checkpoint.reader import Checkpoint
from tokenloom_shard.model.prediction import why_no_head
from tokenloom_shard.settings import ShardSettings


def settle_head(
    settings: ShardSettings, config: ModelConfig | FallbackConfig, checkpoint: Checkpoint
) -> tuple[ShardSettings, ModelConfig | FallbackConfig, str]:
    """Give the settings and the config to go on with, and a warning if --prediction-head cannot be followed.

    That is no reason to refuse a start: other servers' flags ask for a head too, and no answer depends on it. A prefill
    group drafts nothing, but runs the head all the same, since its pages must be like those of its decode groups.
    """
    if not settings.prediction_head:
        return settings, config, ""
    changes: dict[str, object] = {"prediction_head": False}
    if settings.draft_model:
        reason = "--draft-model is given too"
    elif settings.speculate == 0:
        reason = "--speculate is 0"
    elif isinstance(config, FallbackConfig):
        reason = "transformers runs this model"
    else:
        reason = why_no_head(config, checkpoint)
        if not reason:
            return settings, config.model_copy(update={"runs_prediction_head": True}), ""

    may_refuse_drafts = isinstance(config, FallbackConfig) or config.pooling is not None
    if may_refuse_drafts and not settings.draft_model:
        changes["speculate"] = 0
    return settings.model_copy(update=changes), config, f"--prediction-head has no effect here: {reason}"
