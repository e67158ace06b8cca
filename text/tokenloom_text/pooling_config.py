"""How a checkpoint turns token states into embeddings or class scores, by its sentence-transformers files."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, PositiveInt, TypeAdapter, ValidationError

from tokenloom_proto.errors import StartupError
from tokenloom_text.files import describe_problem, read_json

T = TypeVar("T", bound=BaseModel)
Task = Literal["auto", "generate", "embed", "classify", "token_classify"]
Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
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


class Module(BaseModel):
    type: Annotated[Literal["transformer", "pooling", "dense", "normalize"], _ClassName]
    path: Annotated[str, Field(pattern=r"^[\w-]*$")] = ""


class Dense(BaseModel):
    path: str
    in_features: PositiveInt
    out_features: PositiveInt
    bias: bool = True
    activation_function: Annotated[Literal["identity", "tanh", "relu", "gelu", "sigmoid"], _ClassName] = "tanh"
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding", "scores"] = "sentence_embedding"
    use_residual: Literal[False] = False


class PoolingConfig(BaseModel):
    task: Task
    forced_mode: Mode | None = None  # by the operator
    pooling_mode: Annotated[list[Mode], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
    include_prompt: bool = True
    dense: list[Dense] = []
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
    """None if the model is to generate."""
    config = read_json(folder / "config.json")
    general = read_json(folder / "config_sentence_transformers.json", required=False)
    own_task: Task = "classify" if general.get("model_type") == "CrossEncoder" else "embed"  # if it has modules
    modules = _read_modules(folder) if task in ("auto", own_task) else []
    pooling = next((read_json(folder / m.path / "config.json") for m in modules if m.type == "pooling"), None)
    if task == "auto":
        task = own_task if pooling is not None else "embed" if mode else _task_of(config, is_encoder)
    if mode and task != "embed":
        raise StartupError(f"--pooling is for the task embed, not {task}")
    if task == "generate":
        return None

    values = general | _read_text_settings(folder) | (pooling or {})
    switched = [mode for switch, mode in _MODE_SWITCHES.items() if values.get(switch)]
    usual = "mean" if pooling is not None else "cls" if is_encoder else "lasttoken"
    values |= {
        "task": task,
        "forced_mode": mode,
        "pooling_mode": mode or values.get("pooling_mode") or switched or usual,
    }
    dense = [(module.path, folder / module.path / "config.json") for module in modules if module.type == "dense"]
    values["dense"] = [_parse(Dense, read_json(file) | {"path": path}, file) for path, file in dense]
    if task == "embed":
        values["normalizes"] = pooling is None or modules[-1].type == "normalize"
        values["matryoshka_dimensions"] = config.get("matryoshka_dimensions")
    else:
        labels = config.get("id2label") or {}
        count = values["dense"][-1].out_features if dense else len(labels) or config.get("num_labels", 2)
        values["labels"] = [str(labels.get(str(i), f"LABEL_{i}")) for i in range(count)]
        values["activation_fn"] = _activation(config, general, count)
    pooling_config = _parse(PoolingConfig, {name: value for name, value in values.items() if value is not None}, folder)
    if pooling_config.default_prompt_name not in (None, *pooling_config.prompts):
        raise StartupError(
            f"config_sentence_transformers.json has no prompt named {pooling_config.default_prompt_name!r}"
        )
    return pooling_config


def _task_of(config: dict[str, Any], is_encoder: bool) -> Task:
    if not config.get("architectures"):
        return "embed" if is_encoder else "generate"
    name = str(config["architectures"][0])
    if any(
        str(code).endswith(f".{name}") and auto.endswith(("CausalLM", "Seq2SeqLM"))
        for auto, code in (config.get("auto_map") or {}).items()
    ):
        return "generate"  # the model's own code names its classes as it likes
    for ending, task in _TASK_ENDINGS.items():
        if name.endswith(ending):
            return task
    raise StartupError(f"The head of {name} is not supported; --task embed serves the model without it")


def _read_modules(folder: Path) -> list[Module]:
    path = folder / "modules.json"
    try:
        modules = TypeAdapter(list[Module]).validate_json(path.read_text("utf-8-sig")) if path.is_file() else []
    except ValidationError as error:
        raise StartupError(f"Cannot serve {path}:{describe_problem(error)}") from None
    order = ["transformer", "pooling", "dense", "normalize"]
    if modules != sorted(modules, key=lambda module: order.index(module.type)):
        raise StartupError(f"Cannot serve {path}: its modules must come in the order {', '.join(order)}")
    return modules


def _read_text_settings(folder: Path) -> dict[str, Any]:
    settings = read_json(folder / "sentence_bert_config.json", required=False)
    if others := set(settings.pop("modality_config", ())) - {"text"}:
        why = ", which puts every input through the chat template" * (others == {"message"})
        raise StartupError(f"Cannot serve sentence_bert_config.json: `modality_config` has {min(others)}{why}")
    if unknown := [name for name, value in settings.items() if value and name not in _KNOWN_SETTINGS]:
        raise StartupError(f"Cannot serve sentence_bert_config.json: `{unknown[0]}` is not supported")
    length = read_json(folder / "tokenizer_config.json", required=False).get("model_max_length")
    is_limit = isinstance(length, int) and 0 < length < 2**31  # tokenizers with none say 1e30
    return settings | {"max_seq_length": settings.get("max_seq_length") or (length if is_limit else None)}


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
