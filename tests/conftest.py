import os
import re

import pytest
from hypothesis import settings

from tests.support.models import CROSS_ENCODER, EMBEDDER, SMOL, save_tiny
from tests.support.server import Server
from tokenloom_launcher.download import find_model

os.environ |= {"DEVICE": "cpu", "TRITON_INTERPRET": "1"}  # `make gpu-check` skips this file, and uses the GPU
if "PYTEST_XDIST_WORKER" in os.environ:  # threads that spin would starve the other worker
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"

collect_ignore = ["rehearsal"]  # `make gpu-rehearsal` runs it, with the interpreter off

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# `make test` leaves these to `make test-slow`. Each takes long, and most have a smaller relative that always runs.
SLOW = [
    r"test_kernels.py::.*\[triton-.*dtype2",  # float16 in the interpreter
    r"test_gpu_path.py::test_(a_model_matches|each_family|adapters_match|ranks_match|quantised|an_encoder|overlapped)",
    r"test_attention_matches_torch_however_it_is_chunked\[triton-(9-|4-2-80)",
    r"test_attention_with_norms_a_cap_three_axes_and_an_image\[triton-0",
    r"test_alone_crowded_cached_chunked_and_preempted\[smol",
    r"test_more_ranks_than_key_value_heads_with_biases\[4",
    r"test_a_signal_lets_streams_finish_and_leaves_nothing\[2",
    "test_replies_to_varied_schemas_finish_and_validate",
    "test_bfloat16_is_no_further_off_than_in_transformers",
    "test_a_wheel_built_from_the_sdist_has_the_kernels",
    "test_nor_does_it_on_the_pooling_routes",
    "test_three_adapters_and_the_base_in_one_batch_match_peft",
    "test_the_real_model_on_one_two_and_three_shards",
    r"test_the_same_answer_whatever_the_load_on_three_shards\[float32",
    "test_no_generated_request_gets_a_5xx_or_breaks_the_schema",
    "test_a_reader_that_has_stopped_loses_its_place",
    "test_a_git_url_without_a_compiler",
    "test_torchrun_restarts_a_group_and_lets_it_drain",
    "test_each_replica_is_restarted_and_given_up_by_itself",
    "test_greedy_text_is_that_of_transformers",
    "test_two_hosts_answer_as_one_does_and_end_together",
    "test_a_group_that_keeps_dying_ends_the_launcher_with_its_error",
    "test_a_checkpoint_without_tokenizer_json_is_converted_once",
    "test_prompt_logprobs_of_a_long_prompt_take_little_memory",
    "test_a_shard_that_stops_under_load_fails_no_request",
    "test_three_shards_load_swap_refuse_and_drop_together",
    "test_a_second_ctrl_c_stops_at_once",
    "test_a_bad_adapter_stops_the_start",
    "test_a_models_own_code_cannot_be_split_or_quantised",
]


def pytest_collection_modifyitems(items):
    for item in items:
        if re.search("|".join(SLOW), item.nodeid):
            item.add_marker("slow")


@pytest.fixture(scope="session")
def smol():
    """The folder of a real model."""
    return find_model(SMOL, None)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a model with random weights, awkward sizes and no tokenizer."""
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_chat(tmp_path_factory, smol):
    """A tiny model with the real one's tokenizer."""
    return save_tiny(tmp_path_factory.mktemp("tiny_chat"), tokenizer_from=smol)


@pytest.fixture(scope="session")
def server(smol):
    """The real model, with default settings."""
    with Server() as running:
        yield running


@pytest.fixture(scope="session")
def embedder():
    with Server(EMBEDDER) as running:
        yield running


@pytest.fixture(scope="session")
def cross_encoder():
    with Server(CROSS_ENCODER) as running:
        yield running
