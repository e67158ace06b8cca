"""The fields that change the answer in some server that we stand in for.

A body that does not implement one of these refuses it by name, unless it has a value at which it changes nothing.
Other unknown fields are ignored, as they are upstream.
"""

_NEUTRAL_IF_EMPTY = """
    adapter_id allowed_token_ids audio audio_data bad_words cache_salt chat_template custom_logit_processor
    custom_params dimensions dry_multiplier dynatemp_range ebnf echo extra_key frequency_penalty function_call
    functions grammar guided_choice guided_grammar guided_json guided_regex ignore_eos image_data images input_embeds
    input_type instruction json_schema logit_bias logits_processors logprobs lora_id lora_path max_chunks_per_doc
    max_completion_tokens max_new_tokens max_tokens max_tokens_per_doc max_tokens_per_query media_io_kwargs
    min_new_tokens min_p min_tokens mirostat mm_processor_kwargs n_predict no_repeat_ngram_size no_stop_trim
    output_dimension presence_penalty prompt_embeds prompt_name rank_fields raw_scores regex repeat_last_n
    return_bytes return_entropy return_full_text return_hidden_states return_token_ids return_tokens_as_token_ids
    sampling_params sampling_seed session_params stop stop_regex stop_sequences stop_token_ids structural_tag
    structured_outputs suffix tool_prompt tools top_a top_k top_logprobs top_n top_n_tokens truncate
    truncate_prompt_tokens truncation_side use_beam_search video_data watermark web_search_options xtc_probability
"""
_NEUTRAL_IF_ONE = "best_of length_penalty n num_beams repeat_penalty repetition_penalty top_p typical_p"
_NEUTRAL_IF_TRUE = "do_sample normalize skip_special_tokens use_activation"
_NEVER_NEUTRAL = "add_special_tokens include_stop_str_in_output prompt_logprobs seed temperature"

# For each field, the values at which it changes nothing. False also stands for 0, which equals it.
NEUTRAL: dict[str, list[object]] = {
    **{name: [False, "", [], {}, [None]] for name in _NEUTRAL_IF_EMPTY.split()},
    **{name: [1] for name in _NEUTRAL_IF_ONE.split()},
    **{name: [True] for name in _NEUTRAL_IF_TRUE.split()},
    **{name: [] for name in _NEVER_NEUTRAL.split()},
    "top_n_sigma": [-1, 0],
    "modalities": [[], ["text"]],
    "response_format": [{"type": "text"}],
    "tool_choice": ["none", "auto"],
}
