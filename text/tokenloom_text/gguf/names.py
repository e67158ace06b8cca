"""What the names of GGUF files say: which are parts of one model, how that is quantised, and which hold none."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path, PurePath
from typing import TypeVar

from tokenloom_proto.errors import StartupError

_P = TypeVar("_P", bound=PurePath)

_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
# An encoder of media, and heads that only draft for another model.
_COMPANION = re.compile(r"mmproj|^(mtp|eagle3|dflash)-", re.IGNORECASE)
# The statistics for a quantiser. A model that was quantised with them may have the word too, beside its tag.
_IMATRIX = re.compile(r"^imatrix|[-._]imatrix\.gguf$", re.IGNORECASE)
_TAG = re.compile(
    r"(?:^|[-._ ])((?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|B?FP?16|FP?32|(?:MX|NV)FP4(?:_MOE)?))(?=$|[-._ ])",
    re.IGNORECASE,
)


def has_gguf_suffix(path: PurePath) -> bool:
    return path.suffix.lower() == ".gguf"


def parts_of(path: _P) -> list[_P]:
    """Give all the files of the model that this is a file of, in order."""
    match = _PART.fullmatch(path.name)
    if not match or not 1 <= int(match["number"]) <= int(match["count"]):
        return [path]
    numbers = range(1, int(match["count"]) + 1)
    return [path.with_name(f"{match['stem']}-{number:05}-of-{match['count']}{match['suffix']}") for number in numbers]


def complete_parts(path: Path, exists: Callable[[Path], bool] = Path.is_file) -> list[Path]:
    """Give `parts_of` the path, or name the first that is missing."""
    parts = parts_of(path)
    for part in parts:
        if not exists(part):
            raise StartupError(f"{model_name(path)} is split into {len(parts)} files, and {part} is missing")
    return parts


def model_name(path: PurePath) -> str:
    """Give the file's name without its suffix and its part's number."""
    if match := _PART.fullmatch(path.name):
        return match["stem"]
    return path.stem if has_gguf_suffix(path) else path.name


def listed_name(model_id: str) -> str:
    """Give the name under which a server lists a model: that of a GGUF file on this machine, or else its id."""
    path = Path(model_id)
    return model_name(path) if has_gguf_suffix(path) and path.expanduser().is_file() else model_id


def _holds_model(path: PurePath) -> bool:
    if not has_gguf_suffix(path) or path.name.startswith(".") or _COMPANION.search(path.name):
        return False
    is_quantised = any("Q" in tag.upper() for tag in _TAG.findall(path.name))
    return is_quantised or not _IMATRIX.search(path.name)


def models_among(paths: Iterable[_P]) -> list[_P]:
    """Give one file for each GGUF model that these hold: the earliest of its parts."""
    models: dict[PurePath, _P] = {}
    for path in sorted(filter(_holds_model, paths)):
        models.setdefault(path.parent / model_name(path), path)
    return list(models.values())


def tag_of(path: PurePath) -> str:
    """Give the quantisation that a file's name or else its folder's says, or the whole name if neither does."""
    for name in (model_name(path), path.parent.name):
        if found := _TAG.findall(name):
            return str(found[-1]).upper()
    return model_name(path)


def with_tag(models: list[_P], tag: str, is_exact: bool = False) -> list[_P]:
    """Give the models that a tag or a file's name picks out. If none has just that tag, UD-Q4_K_M passes for Q4_K_M."""
    wanted = tag.lower()
    if has_gguf_suffix(PurePath(wanted)):
        first_part = parts_of(PurePath(wanted))[0]
        return [path for path in models if f"/{parts_of(path)[0]}".lower().endswith(f"/{first_part}")]
    exact = [path for path in models if wanted in (tag_of(path).lower(), model_name(path).lower())]
    if exact or is_exact:
        return exact
    word = re.compile(rf"(^|[-.]){re.escape(wanted)}($|[-.])")
    return [path for path in models if word.search(model_name(path).lower())]
