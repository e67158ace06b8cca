"""Where the servers that speak TGI's API differ. `--compat` picks a row."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Compat:
    """One server's defaults and shapes. The defaults of this class are tokenloom's own."""

    max_new_tokens: int | None = 20  # the default; None: all the room that is left
    defaults: Mapping[str, object] = field(default_factory=dict)  # of parameters
    without_parameters: Mapping[str, object] = field(default_factory=dict)  # more, for a body that has none
    min_room: int | None = None  # a larger max_new_tokens shrinks to the room that is left, if that is this much
    root_echoes: bool = False  # on `/`, `return_full_text` is the default
    root_lists: bool = True  # on `/`, the reply is an array of one
    any_temperature_samples: bool = False  # a temperature switches sampling on, even 1, and top-k and the like do not
    top_n_is_window: bool = False  # `top_n_tokens` means `repeat_last_n`
    details_have_prefill: bool = False  # `details` implies `decoder_input_details`
    tokens_are_arrays: bool = False  # of id, text and logprob
    streams_count: bool = True  # events have `index` and `input_length`
    streams_are_terse: bool = False  # no nulls or keep-alives, and the finish is an event of its own
    errors_have_type: bool = True


COMPAT = {
    "none": Compat(),
    "tgi": Compat(max_new_tokens=None, without_parameters={"do_sample": True}, min_room=1024, root_echoes=True),
    "tgi-classic": Compat(
        root_lists=False, details_have_prefill=True, tokens_are_arrays=True, streams_count=False, errors_have_type=False
    ),
    "candle": Compat(
        max_new_tokens=50,
        defaults={"repetition_penalty": 1.1, "seed": 42, "top_n_tokens": 64},
        without_parameters={"stop": ["<|endoftext|>", "</s>"]},
        any_temperature_samples=True,
        top_n_is_window=True,
        streams_count=False,
        streams_are_terse=True,
    ),
}
