"""What a batch knows of its models before any is loaded: which one a line is for, and a *stamp* for each.

A stamp is a short hash that ends an output line's id. By it, a later run knows whether it would have written that line.
"""

import hashlib
import json
from collections.abc import Sequence

from tokenloom_launcher.adapter_sources import adapter_sources
from tokenloom_launcher.commands.run_batch.contents import describe_contents
from tokenloom_launcher.commands.run_batch.lines import STAMP_DIGITS, RequestLine
from tokenloom_launcher.downloads.gguf import local_file
from tokenloom_launcher.settings import Settings
from tokenloom_text.gguf.names import listed_name

# Stored files depend on this list, and on the rest of a stamp. Settings of speed, memory and limits are not in it, so
# that a run can be resumed with other ones.
ANSWER_SETTINGS = {
    *("revision", "task", "pooling", "dtype", "kv_cache_dtype", "quantize", "compat", "max_video_frames"),
    *("default_chat_template_kwargs", "tool_call_parser", "reasoning_parser", "default_thinking_budget"),
    *("generation_config", "override_generation_config", "max_reply_tokens", "watermark_gamma", "watermark_delta"),
}
SECRET_SETTINGS = {"api_key", "admin_key", "hf_token", "ssl_keyfile_password"}


class Models:
    """The models of one run."""

    def __init__(self, models: Sequence[Settings]) -> None:
        self._models = models
        self._queues: dict[str, str] = {}  # by each name that a body may have
        self._stamps: dict[str, str] = {}  # likewise
        all_stamps = []
        adapter_stamps: list[str] = []
        for settings in models:
            names = settings.accepted_names(settings.model_id)
            stamp = _model_stamp(settings)
            stamps = dict.fromkeys(names, stamp)
            sources = adapter_sources(settings.lora_adapters)
            adapters = {source.name: _stamp(stamp, describe_contents(source.path)) for source in sources}
            stamps |= adapters | {f"{base}:{name}": adapters[name] for base in names for name in adapters}
            self._stamps |= stamps
            self._queues |= dict.fromkeys(stamps, names[0])
            all_stamps.append(stamp)
            adapter_stamps += adapters.values()
        # The server chooses the model of a line that names none, so any of them may have answered it.
        self._stamps[""] = _joined(all_stamps)
        self._stamp_of_all = _joined(all_stamps + adapter_stamps)  # for a name that is spelled in some other way
        all_settings = [each.model_dump_json(exclude=SECRET_SETTINGS, exclude_defaults=True) for each in models]
        self._settings_stamp = _stamp(*all_stamps, *all_settings)

    def queue_of(self, line: RequestLine) -> str:
        """Give a name that the line shares only with lines for the same model."""
        if len(self._models) == 1:
            return self._models[0].model_id
        return self._queues.get(line.model) or line.model or line.url

    def settings_of(self, name: str) -> Settings:
        """Give the settings of the model that a body's name stands for, or else the first model's."""
        queue = self._queues.get(name)
        named = (each for each in self._models if each.accepted_names(each.model_id)[0] == queue)
        return next(named, self._models[0])

    def concurrency(self, queue: str) -> int:
        """Give how many requests to keep open: a batch that runs, and another that is ready to take its places."""
        named = [each for each in self._models if queue in (listed_name(each.model_id), *each.served_model_name)]
        return max(
            min(2 * each.max_batch_size * each.replicas, each.max_concurrent_requests) for each in named or self._models
        )

    def answer_stamp(self, model: str) -> str:
        """Give the stamp of an answer to a line that names this model."""
        return self._stamps.get(model, self._stamp_of_all)

    def error_stamp(self, number: int) -> str:
        """Give the stamp of a refusal. Any setting may have caused it, and its message has the line's number."""
        return _stamp(self._settings_stamp, number)


def _model_stamp(settings: Settings) -> str:
    chosen = settings.model_dump(mode="json", include=ANSWER_SETTINGS, exclude_defaults=True)
    if settings.chat_template:
        chosen["chat_template"] = describe_contents(settings.chat_template)
    return _stamp(describe_contents(local_file(settings.model_id) or settings.model_id), chosen)


def _joined(stamps: list[str]) -> str:
    return stamps[0] if len(stamps) == 1 else _stamp(*stamps)


def _stamp(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:STAMP_DIGITS]
