"""Command lines as users of TGI, vLLM and SGLang write them."""

import http.server
import logging
import re
import shlex
import subprocess
import threading
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.server import SERVE, failure
from tokenloom_launcher.cli import PURPOSES
from tokenloom_launcher.flags.catalog import FLAGS, SPELLINGS
from tokenloom_launcher.flags.kinds import Arity, NoEffect, Refused
from tokenloom_launcher.flags.reading import Flags
from tokenloom_launcher.flags.validation import BadSettings
from tokenloom_launcher.processes.layout import settle_devices
from tokenloom_launcher.settings import Settings, flag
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
    "kv-cache-dtype": "fp8_e4m3fn",
    "trust-remote-code": "true",
    "json-output": "true",
}


def read(*arguments, command="serve", **environment):
    return Flags(list(map(str, arguments)), environment, command).settings()


def read_line(line, **environment):
    return read(*shlex.split(line), **environment)


def problems(line, **environment):
    with pytest.raises(BadSettings) as error:
        read_line(line, **environment)
    return error.value.problems


@pytest.mark.parametrize("as_variable", [False, True])
@pytest.mark.parametrize("name", TGI_FLAGS.split())
def test_each_of_tgis_works_or_is_named(name, as_variable, caplog):
    variable, value = name.upper().replace("-", "_"), VALUES.get(name, "7")
    is_switch = name.startswith(("trust", "enable", "disable", "json")) or name == "ngrok"
    try:
        with caplog.at_level(logging.WARNING):
            settings = read(**{variable: value}) if as_variable else read(f"--{name}", *[value] * (not is_switch))
    except StartupError as error:
        assert f"{variable if as_variable else name} cannot be " in str(error)
    else:
        assert settings != read() or f"{variable if as_variable else name} has no effect here: " in caplog.text


def test_vllms_and_sglangs_names():
    ours = read(
        *shlex.split("--model-id m --num-shard 2 --max-total-tokens 99 --cuda-memory-fraction 0.5 --hostname ::")
    )
    assert read(*shlex.split("m -tp 2 --max-model-len=99 --gpu-memory-utilization 0.5 --host ::")) == ours
    assert read(*shlex.split("--model-path m --tp 2 --context-length 99 --mem-fraction-static 0.5 --host ::")) == ours
    assert (read("--dtype", "half").dtype, read("--no-enable-prefix-caching").prefix_caching) == ("float16", False)


def test_a_shard_ignores_the_reasoning_parser(caplog):
    read("m", "--reasoning-parser", "qwen3", command="shard")
    assert "--reasoning-parser has no effect here" in caplog.text


def test_a_shard_takes_the_flags_of_https_that_turn_it_off():
    assert read("--ssl-cert-reqs", "0", "--no-enable-ssl-refresh", command="shard") == read(command="shard")
    with pytest.raises(BadSettings, match="a shard has no HTTP port"):
        read("--ssl-cert-reqs", "2", command="shard")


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
    with pytest.raises(StartupError, match="--otlp-traces-endpoint is 'http://c:4318/v1/traces'"):
        read("--otlp-traces-endpoint", "http://c:4318/v1/traces")


@pytest.mark.parametrize("value", ["AUTO", "None", "null", "false", "0", "", "BF16", "float16"])
def test_cache_types_that_ask_for_nothing_are_let_through(value):
    assert read(f"--kv-cache-dtype={value}") == read(KV_CACHE_DTYPE=value) == read()
    assert read(f"--kv-cache-dtype={value}", "--shards", "a:1", command="router").kv_cache_dtype == "auto"


@pytest.mark.parametrize(
    ("line", "warnings"),
    [
        ("--kv-cache-dtype float16", ["--kv-cache-dtype has no effect here"]),
        ("-ctk q8_0", ["Keys and values have one type here, and the last flag counts"]),
        ("-ctk q8_0 -ctv f16", ["Keys and values have one type here, and the last flag counts"]),
        ("-ctk q8_0 --cache-type-v q8_0", []),
    ],
)
def test_a_cache_type_that_is_not_followed_to_the_letter_is_logged(line, warnings, caplog):
    read_line(line)
    assert [message.partition(":")[0] for message in caplog.messages] == warnings


def test_a_flag_beats_tgis_variable():
    assert read("--kv-cache-dtype", "auto", KV_CACHE_DTYPE="fp8", NGROK="0") == read()
    assert read(command="router", SHARDS="a:1", DISABLE_CUSTOM_KERNELS="true").kernels == "auto"


def test_a_switch_that_stands_for_a_value_beats_the_settings_flag(caplog):
    assert read("--kernels", "portable", DISABLE_CUSTOM_KERNELS="true").kernels == "torch"
    assert caplog.messages == ["The variable DISABLE_CUSTOM_KERNELS overrides --kernels"]
    assert (
        read("--kernels", "portable", "--no-disable-custom-kernels", DISABLE_CUSTOM_KERNELS="1").kernels == "portable"
    )


def test_max_total_tokens_limits_one_sequence_also_beside_sglangs_flag(caplog):
    assert read_line("--context-length 99 --max-total-tokens 90") == read_line("--max-total-tokens 90")
    (warning,) = caplog.messages
    assert "--max-batch-total-tokens" in warning


def test_sagemakers_lists_add_up_with_the_command_lines():
    assert read("--lora-adapters", "b=y", SM_VLLM_LORA_MODULES="a=x").lora_adapters == ["a=x", "b=y"]


def test_an_adapters_folder_may_begin_with_a_bracket():
    assert read(LORA_ADAPTERS="[old]/a").lora_adapters == ["[old]/a"]


def test_common_variables_are_not_taken_for_flags(caplog):
    assert read(CONFIG="/none.yaml", ROOT_PATH="/app", SEED="1", TOKENIZER="x", MIDDLEWARE="y") == read()
    assert read(SSL_CERT_FILE="/a", SSL_CERTFILE="/a", SSL_CIPHERS="HIGH", SSL_CERT_REQS="none") == read()
    assert read(TOKENLOOM_SSL_CIPHERS="HIGH").ssl_ciphers == "HIGH"
    assert not caplog.text


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--max_model_len 4k", "--max-total-tokens 4000"),
        ("--max-model-len=4K --max-num-batched-tokens 4.1k", "--max-total-tokens 4096 --max-batch-prefill-tokens 4100"),
        ("--context-length 1Mi --payload-limit 2m", "--max-total-tokens 1048576 --payload-limit 2000000"),
        ("--max-model-len -1 --chunked-prefill-size -1 --quantization None --model-impl vllm", ""),
        ("--max-model-len auto --allowed-local-media-path '' --hf-token", ""),
        ("--tensor-parallel 2 --gpu-memory-util .5 --served-model a", "--tp 2 --mem-frac .5 --served-model-name a"),
        ("-tp=2 -p8080 -q awq -O3 -cc.mode=3 -ep m", "m --num-shard 2 --port 8080 --quantize awq"),
        ("--disable-prefix-caching", "--no-prefix-caching"),
        ("--enable_prefix_caching=False", "--no-prefix-caching"),
        ("--disable-radix-cache --enable-prefix-caching", "--no-prefix-caching"),
        ("--is-embedding --task generate", "--task embed"),
        ("'' --model-id m", "m"),
        ("--model-id a --api-key k org/m", "org/m --api-key k"),
        ("--weights-cache-override 0 --load-format 0 --tokenizer 0 --pooler-config 0", ""),
        ("--trust-remote-code true m", "m --trust-remote-code"),
        ("--port 1 --port 2 --served-model-name a --served-model-name b", "--port 2 --served-model-name a b"),
        ("--served-model-name a b -- m", "m --served-model-name a b"),
        ("--api-key k m", "m --api-key k"),
        ("--chat-template '-{{ x }} --port'", "'--chat-template=-{{ x }} --port'"),
        ("""--allowed-origins '["http://a", "http://b"]' m""", "m --cors-allow-origin http://a http://b"),
        ("""--lora-modules '[{"name": "a", "path": "b"}]'""", """--lora-adapters '{"name": "a", "path": "b"}'"""),
        ("--max-total-tokens 90k --context-length 99", "--max-total-tokens 99"),
        ("--sampling-defaults openai --watchdog-timeout 60.0", "--generation-config vllm --step-timeout 60"),
        ("--media-url-max-file-size-mb 2", "--max-media-bytes 2097152"),
        ("--speculative-algo NGRAM --speculative-num-draft-tokens 3", "--speculate 3"),
        ("--speculative-algo EAGLE3 --speculative-draft-model head --speculative-num-draft-tokens 3", ""),
        ("--speculative-algo EAGLE3 --speculate 2", "--speculate 2"),
        ("--speculative-algo EAGLE --speculative-draft-model head --speculative-num-steps 3", ""),
        ("--speculative-algo EAGLE --speculative-num-draft-tokens 99", "--prediction-head"),
        ("--speculative-algo NEXTN --speculative-num-steps 3", "--prediction-head --speculate 3"),
        ("""-sc '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}'""", "--prediction-head --speculate 2"),
        ("--speculate 1 -sc.method mtp -sc.num_speculative_tokens 2", "--prediction-head --speculate 1"),
        ("--spec-method mtp --spec-tokens 99", "--prediction-head --speculate 64"),
        ("--no-prediction-head --spec-method mtp --spec-tokens many", ""),
        ("""-sc '{"method": "eagle3", "num_speculative_tokens": 2}'""", ""),
        ("-sc '[mtp'", ""),
        ("--draft m", "--draft-model m"),
        ("m --tokenizer m --revision r --code-revision r", "m --revision r"),
        ("--tokenizer_mode mistral --config_format mistral --load_format mistral", ""),
        ("--nnodes 1 --node-rank 0 --hf-overrides {} --no-enable-sleep-mode --kv-cache-dtype bfloat16", ""),
        ("--structured-outputs-config.backend guidance", ""),
        ("--kv-cache-dtype fp8_e4m3", "--kv-cache-dtype fp8"),
        ("-ctk q8_0 -ctv q8_0", "--kv-cache-dtype int8"),
        ("-m m --ctx-size 512 -t 2 --alias a", "m --max-total-tokens 512 --num-threads 2 --served-model-name a"),
        ("-c 0 --threads -1 --jinja -ngl 99", ""),
    ],
)
def test_spellings_that_mean_the_same(theirs, ours):
    assert read_line(theirs) == read_line(ours)


@pytest.mark.parametrize(
    "line",
    [
        """--limit-mm-per-prompt '{"image": 2, "video": 0}'""",
        """--limit-mm-per-prompt '{"image": {"count": 2, "width": 64}, "video": 0, "audio": {"length": 9}}'""",
        "--limit-mm-per-prompt image=2,video=0",
        "--limit_mm_per_prompt.image 2 --limit-mm-per-prompt.video=0",
        """--limit-mm-data-per-request '{"image": 2}' --limit-mm-per-prompt.video 0""",
    ],
)
def test_media_limits(line):
    assert read_line(line).limit_mm_per_prompt == {"image": 2, "video": 0}


def test_dotted_fields_nest_and_keep_their_underscores():
    name = "--default-chat-template-kwargs"
    line = f"{name}.enable_thinking false {name}.a.b low {name}.a.c+ x,y {name}.a.c+=z"
    assert read_line(line).default_chat_template_kwargs == {
        "enable_thinking": False,
        "a": {"b": "low", "c": ["x", "y", "z"]},
    }


def test_each_flag_without_effect_is_logged_once_as_it_was_typed(caplog):
    read_line("m --block_size 16 --block_size 32 --no-async-scheduling -pp 1 --cuda-graph-bs 1 2 --kv-cache-dtype auto")
    named = [message.partition(" has no effect here: ")[0] for message in caplog.messages]
    assert named == ["--block_size", "--no-async-scheduling", "--cuda-graph-bs", "-pp"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--max-modle-len 9", "--max-modle-len is not a flag here; did you mean --max-model-len?"),
        ("-port 9", "-port is not a flag here; did you mean --port?"),
        ("--max-num 9", "--max-num is the start of several flags: --max-num-batched-tokens, "),
        ("--max_model_len 4x", "--max_model_len is '4x': "),
        ("--max-model-len 1.5K", "--max-model-len is '1.5K': K counts in powers of 1,024"),
        ("--max-num-batched-tokens 2m", "--max-num-batched-tokens is '2m': Input should be less than"),
        ("--step-timeout 5m", "--step-timeout is '5m': "),
        ("--dtype bflaot16", "did you mean bfloat16?"),
        ("--tool-call-parser qwen9", "--tool-call-parser is 'qwen9': "),
        ("--kv-cache-dtype fp8_e5m2", "Here fp8 is E4M3"),
        ("-ctk q4_0", "-ctk is 'q4_0': "),
        ("m --tokenizer other", "--tokenizer cannot be 'other': "),
        ("--masked-token-ids 0", "--masked-token-ids cannot be used: "),
        ("--device-ids 0", "set CUDA_VISIBLE_DEVICES"),
        ("--model-checksum", "--model-checksum cannot be used: "),
        ("--structured-outputs-config.disable_any_whitespace true", "--structured-outputs-config cannot be used: "),
        ("--port --trust-remote-code", "--port needs a value"),
        ("--trust-remote-code=perhaps", "--trust-remote-code is 'perhaps', but a switch is true or false"),
        ("--default-chat-template-kwargs {a:1}", "this is not JSON"),
        ("--default-chat-template-kwargs [1]", "--default-chat-template-kwargs is '[1]': "),
        ("--override-generation-config.top_p 7", "--override-generation-config has top_p: "),
        ("--override-generation-config.num_beams 2", "has num_beams: that field is not supported"),
        ("--limit-mm-per-prompt.images 1", "--limit-mm-per-prompt has images: "),
        ("--custom-labels ok 1st", "--custom-labels is '1st': "),
        ("--api-key ''", "--api-key is '': "),
        ("m --port 1 n", "several models stand side by side"),
        ("m --port 1 2", "'2' is not a flag, and --port before it takes one value"),
        ("'--port 1'", "--port and its value are one argument"),
    ],
)
def test_a_bad_flag_is_named_as_it_was_typed(line, message):
    (problem,) = problems(line)
    assert message in problem


def test_no_secret_is_repeated():
    found = problems("--model m --api-key a secret --ssl-keyfile-password secret --apikey=secret --admin-keys secret")
    assert len(found) == 3
    assert "secret" not in "".join(found)


@pytest.mark.parametrize(
    "line",
    [
        "m --api-key -secret",
        "m --admin-key --secret",
        "m --admin-key a secret",
        "m --hf-token a org/secret",
        "m --ssl-keyfile-password a secret",
    ],
)
def test_a_key_that_is_not_taken_as_one_is_not_shown(line):
    (problem,) = problems(line)
    assert problem.startswith(line.split()[1])
    assert "secret" not in problem


@pytest.mark.parametrize("key", ["*secret", "!secret"])
def test_a_key_that_yaml_cannot_read_is_not_shown(key, tmp_path):
    (tmp_path / "flags.yaml").write_text(f"api-key: {key}")
    (problem,) = problems(f"--config {tmp_path}/flags.yaml")
    assert "line 1" in problem
    assert "secret" not in problem


def test_one_start_names_all_that_is_wrong():
    flags = shlex.split(
        "m --warp-speed=4 --kv_cache_dtype fp4 --max-model-len lots --block-size 16 -tp 0 --enable-http2"
    )
    result = subprocess.run([*SERVE, *flags], capture_output=True, text=True)
    named = sorted(line.split()[1] for line in result.stderr.splitlines())
    assert named == ["--enable-http2", "--kv_cache_dtype", "--max-model-len", "--warp-speed", "-tp"]
    assert result.returncode == 1


def test_a_later_error_names_the_flag_as_it_was_typed(tiny_chat):
    assert "--tensor_parallel_size 7 is more than" in failure(tiny_chat, "--tensor_parallel_size", 7)


def test_the_hubs_token_reaches_the_hub(tmp_path):
    seen = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers["authorization"])
            self.send_error(404)

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        failure("org/gated", "--hf-token", "mine", env=env | {"HF_API_TOKEN": "other"})
        failure("org/gated", env=env | {"HF_API_TOKEN": "tgis"})
        hub.shutdown()
    assert list(dict.fromkeys(seen)) == ["Bearer mine", "Bearer tgis"]


def test_no_name_belongs_to_two_flags():
    counts = Counter(name for each in FLAGS for name in each.names)
    assert [name for name, count in counts.items() if count > 1] == []


def test_every_flag_in_the_tables_has_its_fate_and_leaves_the_model_alone(caplog):
    values = {Arity.SWITCH: [], Arity.ONE: ["7"], Arity.MANY: ["7", "8", "--"]}
    for each in FLAGS:
        if not isinstance(each, NoEffect | Refused):
            continue
        for name in each.names:
            flags = Flags([name, *values[each.arity], "mine"], {})
            assert flags.values == {"model_id": "mine"}
            if isinstance(each, Refused):
                with pytest.raises(BadSettings, match=f"^{name} cannot be "):
                    flags.settings()
            else:
                flags.settings()
                assert caplog.messages[-1] == f"{name} has no effect here: {each.reason}"


def test_reasons_and_remedies_name_only_real_flags():
    advice = " ".join(f"{getattr(each, 'reason', '')} {getattr(each, 'remedy', '')}" for each in FLAGS)
    assert set(re.findall(r"--[\w-]+", advice)) <= SPELLINGS.keys()


WORDS = st.one_of(
    st.sampled_from([flag(name) for name in Settings.names("serve")]),
    st.sampled_from(["--allowed-origins", "--limit-mm-per-prompt.a", "--port.a+", "--hf-overrides", "--", "-", "-O"]),
    st.sampled_from(["1", "-1", "4k", "true", "", "[", "[1]", "[[]]", "{}", '{"image": {"count": []}}', "null", "a=1"]),
    st.text(max_size=5),
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(WORDS, max_size=6))
def test_any_line_gives_settings_or_problems(words):
    try:
        assert isinstance(read(*words), Settings)
    except BadSettings as error:
        assert error.problems


@pytest.mark.parametrize("command", [[], *([name] for name in PURPOSES)], ids=str)
def test_every_command_has_help(command):
    result = subprocess.run([*SERVE[: SERVE.index("serve")], *command, "--help"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith(" ".join(["usage: tokenloom", *command]))
    if command == ["serve"]:
        listed = re.findall(r"^  (--[\w-]+)", result.stdout, re.MULTILINE)
        assert listed[:2] == ["--model-id", "--port"]
        assert sorted(listed) == sorted(["--config", *map(flag, Settings.names("serve"))])
        assert "\nShards and replicas:\n" in result.stdout
