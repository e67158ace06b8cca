"""Writes `--help`, and sorts the settings into the groups in which it and the manual list them."""

import shutil
import textwrap
import typing

from tokenloom_launcher.flags.aliases import ALIASES
from tokenloom_launcher.flags.variables import PREFIXED, variable_of
from tokenloom_launcher.settings import Command, GroupSettings, MonitoringSettings, Settings, choices, flag
from tokenloom_router.settings import RouterSettings, TlsSettings
from tokenloom_shard.settings import GrpcSettings, ShardSettings

# A setting goes in the first group that names it. The last groups take whole classes, so none is left out.
GROUPS = {
    "The model and the address": "model_id port hostname shards served_model_name revision huggingface_hub_cache "
    "hf_token trust_remote_code http_root_path",
    "Several models": "idle_unload pinned memory_budget_gb load_timeout",
    "Access": "api_key api_keys_file admin_key cors_allow_origin",
    "HTTPS": " ".join(TlsSettings.model_fields),
    "Context, batches and memory": "max_total_tokens max_input_tokens max_reply_tokens max_batch_size "
    "max_batch_prefill_tokens max_batch_total_tokens kv_cache_dtype cuda_memory_fraction prefix_caching "
    "prefix_cache_dir prefix_cache_gb",
    "Shards and replicas": " ".join([*GroupSettings.model_fields, "role prefill_peers transfer_timeout"]),
    "Chat and sampling": "chat_template default_chat_template_kwargs tool_call_parser reasoning_parser "
    "generation_config "
    "override_generation_config default_thinking_budget watermark_gamma watermark_delta",
    "Stored responses": "max_response_store_memory response_store_expiration",
    "Adapters and speculation": "lora_adapters max_loras max_lora_rank speculate draft_model prediction_head",
    "Running the model": " ".join(ShardSettings.model_fields),
    "Images, video and audio": "allowed_media_domains allowed_local_media_path media_fetch_timeout max_media_items "
    "limit_mm_per_prompt max_media_bytes max_media_pixels max_media_seconds max_video_frames max_media_memory",
    "Logs, metrics and traces": " ".join(
        [*MonitoringSettings.model_fields, "log_requests log_quiet_paths custom_labels"]
    ),
    "gRPC ports": " ".join(name for name in GrpcSettings.model_fields if "grpc" in name),
    "TGI and SageMaker": " ".join(["compat", *(name for name in RouterSettings.model_fields if "sagemaker" in name)]),
    "Requests and timeouts": " ".join(RouterSettings.model_fields),
    "Other settings": " ".join(Settings.model_fields),
}
INDENT = " " * 8
CONFIG_HELP = (
    "A YAML file of flags, with lines such as `port: 8000`. The command line beats it. "
    "For `serve` it may have a `models:` list, whose entries each have `model-id` and any flags of their own."
)
EPILOG = (
    "Each setting but --pinned and --load-timeout is also a variable: --model-id is MODEL_ID. "
    "A switch has a --no- form. "
    "Counts of tokens and bytes may be written as 4k (4,000) or 4K (4,096). "
    "Every flag of TGI, vLLM and SGLang works, is logged as having no effect, or is refused with the reason."
)


def grouped(names: list[str]) -> dict[str, list[str]]:
    """Sort these settings under their groups' titles."""
    left = set(names)
    groups = {}
    for title, members in GROUPS.items():
        found = [name for name in members.split() if name in left]
        if found:
            groups[title] = found
            left -= set(found)
    return groups


def help_text(program: str, purpose: str, command: Command) -> str:
    models = "[MODEL ...]" if command == "serve" else "[MODEL]"
    sections = [f"usage: {program} {models} [FLAG ...]", _wrapped(purpose)]
    for number, (title, names) in enumerate(grouped(Settings.names(command)).items()):
        lines = [f"{title}:"]
        for name in names:
            lines += [f"  {flag(name)}{_placeholder(name)}", _wrapped(_describe(name), INDENT)]
        if number == 0:
            lines += ["  --config FILE", _wrapped(CONFIG_HELP, INDENT)]
        sections.append("\n".join(lines))
    return "\n\n".join([*sections, _wrapped(EPILOG)])


def _wrapped(text: str, indent: str = "") -> str:
    """A flag is never broken at its dashes, so that it can be copied and searched for."""
    width = max(shutil.get_terminal_size((120, 24)).columns - 2, 40)
    return textwrap.fill(text, width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)


def _describe(name: str) -> str:
    field = Settings.model_fields[name]
    text = field.description or ""
    if values := choices(field.annotation):
        text += f" One of: {', '.join(values)}."
    if field.annotation is bool:
        if field.default:
            text += f" On by default; {flag('no_' + name)} turns it off."
    elif field.default not in (None, [], {}):
        text += f" Default: {field.default}."
    if name in ALIASES:
        text += f" Also {', '.join(ALIASES[name])}."
    if name in PREFIXED:
        text += f" Its variable is {variable_of(name)}."
    return text


def _placeholder(name: str) -> str:
    """Give what stands for the setting's value."""
    field = Settings.model_fields[name]
    if field.annotation is bool:
        return ""
    if typing.get_origin(field.annotation) is list:
        return " X [X ...]"
    return " JSON" if field.default == {} else " X"
