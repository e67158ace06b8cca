"""How a checkpoint turns token states into embeddings or class scores, by its sentence-transformers files."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, PositiveInt, TypeAdapter, ValidationError

from tokenloom_proto.errors import StartupError
from tokenloom_text.files import describe_problem, read_json

T = TypeVar("T", bound=BaseModel)
Task = Literal["auto", "generate", "embed", "classify", "token_classify"]
Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
# The files name a Python class by its whole path: torch.nn.modules.activation.Tanh is read as tanh.
_ClassName = BeforeValidator(lambda path: str(path).rpartition(".")[2].lower())

# Before it had `pooling_mode`, sentence-transformers had a switch for each, and joined their vectors in this order.
_MODE_SWITCHES: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_TASK_ENDINGS: dict[str, Task] = {
    "ForSequenceClassification": "classify",
    "ForTokenClassification": "token_classify",
    **dict.fromkeys(("ForCausalLM", "ForConditionalGeneration", "LMHeadModel", "MTModel"), "generate"),
    **dict.fromkeys(("Model", "ForMaskedLM", "ForPreTraining"), "embed"),
}
_KNOWN_SETTINGS = {"max_seq_length", "do_lower_case", "transformer_task", "module_output_name", "unpad_inputs"}


class ModuleEntry(BaseModel):
    """An entry of modules.json, which lists the stages of a sentence-transformers model."""

    type: Annotated[Literal["transformer", "pooling", "dense", "normalize"], _ClassName]
    path: Annotated[str, Field(pattern=r"^[\w-]*$")] = ""


class DenseLayerConfig(BaseModel):
    """A linear layer that follows the pooling. Its config and weights lie in the subfolder `path`."""

    path: str
    in_features: PositiveInt
    out_features: PositiveInt
    bias: bool = True
    activation_function: Annotated[Literal["identity", "tanh", "relu", "gelu", "sigmoid"], _ClassName] = "tanh"
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding", "scores"] = "sentence_embedding"
    use_residual: Literal[False] = False


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


class PoolingConfig(BaseModel):
    """Everything that a pooling model does besides its forward pass. Most names are sentence-transformers' own."""

    task: Task
    forced_mode: Mode | None = None  # by --pooling
    pooling_mode: Annotated[list[Mode], BeforeValidator(_as_list)]  # several modes' vectors are joined
    include_prompt: bool = True
    dense: list[DenseLayerConfig] = []
    normalizes: bool = True
    truncate_dim: PositiveInt | None = None
    matryoshka_dimensions: list[PositiveInt] = []
    activation_fn: Annotated[Literal["identity", "sigmoid", "softmax"], _ClassName] = "identity"
    labels: list[str] = []
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None


def read_pooling_config(
    folder: Path, task: Task = "auto", mode: Mode | None = None, is_encoder: bool = False
) -> PoolingConfig | None:
    """Give the folder's pooling config, or None if the model is to generate.

    `task` and `mode` are the operator's choices, which beat what the files say.
    """
    config = read_json(folder / "config.json")
    general = read_json(folder / "config_sentence_transformers.json", required=False)
    modules_task: Task = "classify" if general.get("model_type") == "CrossEncoder" else "embed"
    modules = _read_modules(folder) if task in ("auto", modules_task) else []
    pooling = _read_pooling_module(folder, modules)
    if task == "auto":
        if pooling is not None:
            task = modules_task
        elif mode:
            task = "embed"
        else:
            task = _task_of(config, is_encoder)
    if mode and task != "embed":
        raise StartupError(f"--pooling is for the task embed, not {task}")
    if task == "generate":
        return None

    values = general | _read_text_settings(folder) | (pooling or {})
    dense = [_read_dense_layer(folder, module) for module in modules if module.type == "dense"]
    values["task"] = task
    values["forced_mode"] = mode
    values["pooling_mode"] = mode or _stated_modes(values) or _usual_mode(pooling is not None, is_encoder)
    values["dense"] = dense
    if task == "embed":
        values["normalizes"] = pooling is None or modules[-1].type == "normalize"
        values["matryoshka_dimensions"] = config.get("matryoshka_dimensions")
    else:
        values["labels"] = _labels(config, dense)
        values["activation_fn"] = _activation(config, general, len(values["labels"]))
    given = {name: value for name, value in values.items() if value is not None}
    result = _parse(PoolingConfig, given, folder)
    if result.default_prompt_name not in (None, *result.prompts):
        raise StartupError(f"config_sentence_transformers.json has no prompt named {result.default_prompt_name!r}")
    return result


def _read_pooling_module(folder: Path, modules: list[ModuleEntry]) -> dict[str, Any] | None:
    for module in modules:
        if module.type == "pooling":
            return read_json(folder / module.path / "config.json")
    return None


def _read_dense_layer(folder: Path, module: ModuleEntry) -> DenseLayerConfig:
    file = folder / module.path / "config.json"
    return _parse(DenseLayerConfig, read_json(file) | {"path": module.path}, file)


def _stated_modes(values: dict[str, Any]) -> object:
    """Give the modes that the files name, in the newer way or else by the older switches."""
    return values.get("pooling_mode") or [mode for switch, mode in _MODE_SWITCHES.items() if values.get(switch)]


def _usual_mode(has_pooling_module: bool, is_encoder: bool) -> Mode:
    if has_pooling_module:
        return "mean"
    return "cls" if is_encoder else "lasttoken"


def _labels(config: dict[str, Any], dense: list[DenseLayerConfig]) -> list[str]:
    names = config.get("id2label") or {}
    count = dense[-1].out_features if dense else (len(names) or config.get("num_labels", 2))
    return [str(names.get(str(index), f"LABEL_{index}")) for index in range(count)]


def _task_of(config: dict[str, Any], is_encoder: bool) -> Task:
    """Tell the task from the name of the checkpoint's class."""
    if not config.get("architectures"):
        return "embed" if is_encoder else "generate"
    name = str(config["architectures"][0])
    for auto_class, own_class in (config.get("auto_map") or {}).items():
        if str(own_class).endswith(f".{name}") and auto_class.endswith(("CausalLM", "Seq2SeqLM")):
            return "generate"  # the model's own code names its classes as it likes
    for ending, task in _TASK_ENDINGS.items():
        if name.endswith(ending):
            return task
    raise StartupError(f"The head of {name} is not supported; --task embed serves the model without it")


def _read_modules(folder: Path) -> list[ModuleEntry]:
    path = folder / "modules.json"
    if not path.is_file():
        return []
    try:
        modules = TypeAdapter(list[ModuleEntry]).validate_json(path.read_text("utf-8-sig"))
    except ValidationError as error:
        raise StartupError(f"Cannot serve {path}:{describe_problem(error)}") from None
    order = ["transformer", "pooling", "dense", "normalize"]
    if modules != sorted(modules, key=lambda module: order.index(module.type)):
        raise StartupError(f"Cannot serve {path}: its modules must come in the order {', '.join(order)}")
    return modules


def _read_text_settings(folder: Path) -> dict[str, Any]:
    settings = read_json(folder / "sentence_bert_config.json", required=False)
    other_modalities = set(settings.pop("modality_config", ())) - {"text"}
    if other_modalities:
        problem = f"`modality_config` has {min(other_modalities)}"
        if other_modalities == {"message"}:
            problem += ", which puts every input through the chat template"
        raise StartupError(f"Cannot serve sentence_bert_config.json: {problem}")
    unknown = [name for name, value in settings.items() if value and name not in _KNOWN_SETTINGS]
    if unknown:
        raise StartupError(f"Cannot serve sentence_bert_config.json: `{unknown[0]}` is not supported")
    length = read_json(folder / "tokenizer_config.json", required=False).get("model_max_length")
    is_limit = isinstance(length, int) and 0 < length < 2**31  # tokenizers with none say 1e30
    if not settings.get("max_seq_length"):
        settings["max_seq_length"] = length if is_limit else None
    return settings


def _activation(config: dict[str, Any], general: dict[str, Any], num_labels: int) -> str:
    by_problem = {"regression": "identity", "multi_label_classification": "sigmoid"}
    return str(
        general.get("activation_fn")
        or by_problem.get(str(config.get("problem_type")))
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or ("sigmoid" if num_labels == 1 else "softmax")
    )


def _parse(kind: type[T], values: dict[str, Any], source: Path) -> T:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise StartupError(f"Cannot serve {source}:{describe_problem(error)}") from None
