import argparse
import logging
import shlex

import pytest

from tests.support.server import failure
from tokenloom_launcher.foreign import sagemaker_flags
from tokenloom_launcher.layout import settle_devices
from tokenloom_launcher.settings import Settings
from tokenloom_proto.errors import StartupError

TGI_FLAGS = """model-id revision trust-remote-code tokenizer-config-path sharded num-shard quantize dtype kv-cache-dtype
speculate lora-adapters max-concurrent-requests max-best-of max-stop-sequences max-top-n-tokens max-client-batch-size
max-input-tokens max-input-length max-total-tokens max-batch-prefill-tokens max-batch-total-tokens max-batch-size
waiting-served-ratio max-waiting-tokens validation-workers payload-limit enable-prefill-logprobs disable-grammar-support
hostname port prometheus-port api-key cors-allow-origin shard-uds-path master-addr master-port huggingface-hub-cache
weights-cache-override cuda-graphs cuda-memory-fraction disable-custom-kernels rope-scaling rope-factor watermark-gamma
watermark-delta json-output otlp-endpoint otlp-service-name usage-stats ngrok ngrok-authtoken ngrok-edge
graceful-termination-timeout"""
VALUES = {
    "dtype": "bfloat16",
    "sharded": "true",
    "watermark-gamma": "0.3",
    "cuda-memory-fraction": "0.3",
    "hostname": "::1",
    "quantize": "awq",
    "trust-remote-code": "true",
    "json-output": "true",
}


def read(*arguments, command="serve", **environment):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    Settings.add_flags(parser, command)
    return Settings.read(vars(parser.parse_args([*sagemaker_flags(environment), *arguments])), environment, command)


@pytest.mark.parametrize("as_variable", [False, True])
@pytest.mark.parametrize("name", TGI_FLAGS.split())
def test_each_of_tgis_works_or_is_named(name, as_variable, caplog):
    variable, value = name.upper().replace("-", "_"), VALUES.get(name, "7")
    is_switch = name.startswith(("trust", "enable", "disable", "json")) or name == "ngrok"
    try:
        with caplog.at_level(logging.WARNING):
            settings = read(**{variable: value}) if as_variable else read(f"--{name}", *[value] * (not is_switch))
    except StartupError as error:
        assert f"{variable if as_variable else name} cannot be used: " in str(error)
    else:
        assert settings != read() or f"{variable if as_variable else name} has no effect here: " in caplog.text


def test_vllms_and_sglangs_names():
    ours = read(
        *shlex.split("--model-id m --num-shard 2 --max-total-tokens 99 --cuda-memory-fraction 0.5 --hostname ::")
    )
    assert read(*shlex.split("m -tp 2 --max-model-len=99 --gpu-memory-utilization 0.5 --host ::")) == ours
    assert read(*shlex.split("--model-path m --tp 2 --context-length 99 --mem-fraction-static 0.5 --host ::")) == ours
    assert (read("--dtype", "half").dtype, read("--no-enable-prefix-caching").prefix_caching) == ("float16", False)


def test_a_positional_model_is_never_swallowed_or_overruled():
    flags = ["--load-format", "auto", "--pipeline-parallel-size", "1", "--seed", "0"]
    assert read(*flags, "mine", SM_VLLM_MODEL="other", SM_VLLM_ENABLE_LORA="false").model_id == "mine"


def test_container_variables():
    tgi = read(HF_MODEL_ID="m", SM_NUM_GPUS="4", HF_MODEL_QUANTIZE="")
    assert (tgi.model_id, tgi.num_shard, tgi.port, tgi.hostname, tgi.compat) == ("m", 4, 8080, "0.0.0.0", "tgi")
    vllm = read("--port", "9", SM_VLLM_MODEL="m", SM_VLLM_PORT="1", SM_VLLM_ENABLE_PREFIX_CACHING="false")
    assert (vllm.model_id, vllm.port, vllm.prefix_caching, vllm.compat) == ("m", 9, False, "none")
    with pytest.raises(StartupError, match="HF_MODEL_QUANTIZE is 'bitsandbytes'"):
        read(HF_MODEL_QUANTIZE="bitsandbytes")
    assert read("--quantization", "awq_marlin", HF_MODEL_TRUST_REMOTE_CODE="1") == read(
        QUANTIZE="awq", HF_MODEL_TRUST_REMOTE_CODE="true"
    )


def test_sharded_must_agree_with_the_count():
    with pytest.raises(StartupError, match="--sharded is true"):
        settle_devices(read("--sharded", "true", "--device", "cpu"))


def test_a_key_or_a_collector_that_cannot_work_is_refused():
    with pytest.raises(StartupError, match="API_KEY may have only printable ASCII"):
        read(API_KEY="sésame")
    with pytest.raises(StartupError, match="--otlp-endpoint is 'http://c:4318/v1/traces'"):
        read("--otlp-traces-endpoint", "http://c:4318/v1/traces")


def test_an_unknown_flag_is_named():
    assert "--warp-speed is not a flag" in failure("--warp-speed=4")
