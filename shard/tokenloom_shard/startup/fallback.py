"""Loads a model with transformers, and picks the fastest way to run it that gives the model's own answers."""

import contextlib
import logging
import os
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from tokenloom_proto.errors import StartupError
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.checkpoint.config import NetworkConfig
from tokenloom_shard.checkpoint.quantization_config import forget_quantization, read_quantization
from tokenloom_shard.checkpoint.reader import Checkpoint
from tokenloom_shard.hardware.device import Device, Gpu
from tokenloom_shard.hardware.ranks import Group, Placement
from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.cpu import CpuKernels
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.kernels.selection import checked_kernels, choose_kernels
from tokenloom_shard.model.fallback.linears import take_over_linears
from tokenloom_shard.model.fallback.network import Fallback
from tokenloom_shard.model.fallback.padded import Padded
from tokenloom_shard.model.fallback.paged import Paged
from tokenloom_shard.runner.runner import Runner
from tokenloom_shard.scheduler.pages import PAGE_SIZE
from tokenloom_shard.scheduler.planner import Chunk
from tokenloom_shard.scheduler.sequence import Sequence
from tokenloom_shard.settings import ShardSettings
from tokenloom_shard.startup import sizing
from tokenloom_text.files import read_json

log = logging.getLogger(__name__)

PADDED_CONTEXT = 4096  # by default; the attention of such a model may take memory by the square of this
NO_LIMIT = 2**17  # for models whose positions are relative
TRIAL_LENGTHS = (7, 12, 40)  # two are padded together, and one runs apart
TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.1, torch.bfloat16: 0.3}  # of the logits' own spread


@torch.inference_mode()
def load_fallback(
    checkpoint: Checkpoint, settings: ShardSettings, dtype: torch.dtype, device: Device, group: Group
) -> Fallback:
    if isinstance(device, Gpu) and (dtype != checkpoint.dtype or read_quantization(checkpoint.folder)):
        sizing.check_weights_fit([checkpoint.num_parameters * dtype.itemsize], Placement(), Device())  # on the host
    with _as_startup_error():
        model = _load_model(checkpoint, settings.trust_remote_code, dtype).to(device.torch)
        outline = _outline(model)
        used: list[cases.Case] = [cases.Logsumexp(outline.vocab_size), cases.Draw(outline.vocab_size)]
        if not isinstance(device, Gpu):  # the C kernels may take over its linear layers
            used.append(cases.Matmul(cases.WeightShape(192, 192, has_bias=True)))
        kernels = checked_kernels(choose_kernels(settings.kernels, dtype, device), used, group)
        padded = Padded(model, outline, kernels, group, checkpoint.digest.hexdigest())
        texts = [[(7 + 13 * i * size) % padded.config.vocab_size for i in range(size)] for size in TRIAL_LENGTHS]
        if isinstance(kernels, CpuKernels) and take_over_linears(model, kernels, lambda: _own_logits(padded, texts[0])):
            kernels.use_threads(torch.get_num_threads())
        expected = [_own_logits(padded, text) for text in texts]

    for way, make in _ways(padded, settings, device):
        try:
            network = make()
            network.kernels.batch_invariant = network.kernels.overlaps = False
            _try_out(network, texts, expected)
        except StartupError:  # our kernels failed, which is no reason to serve more slowly
            raise
        except Exception as error:
            log.info(f"It cannot run {way}: {str(error).strip()[:200]}")
        else:
            log.info(f"transformers runs the model, {way}. The last bits of an answer can vary with the batch")
            return network
    raise StartupError("transformers gives no steady answers from this model; the log says what was tried")


@torch.inference_mode()
def guess_fallback(
    checkpoint: Checkpoint, settings: ShardSettings, kernels: Kernels, group: Group
) -> tuple[str, Fallback]:
    """Only a trial with the weights can settle the way, so this is the first that the model's shapes allow."""
    with _as_startup_error():
        model = _load_model(checkpoint, settings.trust_remote_code, kernels.dtype)
        padded = Padded(model, _outline(model), kernels, group, "")
    for way, make in _ways(padded, settings, kernels.device):
        with contextlib.suppress(Exception):
            return way, make()
    raise AssertionError("a padded network can always be made")


@contextlib.contextmanager
def _as_startup_error() -> Iterator[None]:
    try:
        yield
    except (StartupError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a model's code may raise anything
        raise StartupError(f"transformers cannot run this model: {str(error).strip().partition(chr(10))[0]}") from None


def _ways(padded: Padded, settings: ShardSettings, device: Device) -> Iterator[tuple[str, Callable[[], Fallback]]]:
    model, kernels, group = padded.model, padded.kernels, padded.group
    configs = [(m.config, m.config._attn_implementation) for m in model.modules() if hasattr(m, "config")]

    def paged() -> Fallback:
        network = Paged(model, _outline(model), kernels, group, padded.digest)
        network.plug_in(max(2 * PAGE_SIZE, sizing.context_length(network.config, settings)))
        own = choose_kernels(kernels.name, kernels.dtype, device)
        network.attend_with(checked_kernels(own, network.kernel_cases(), group))
        return network

    if not padded.config.is_encoder_decoder:
        yield "with our paged cache", paged
    for config, usual in configs:
        config._attn_implementation = usual
    padded.config.usual_context = min(padded.config.usual_context or NO_LIMIT, PADDED_CONTEXT)
    yield "in padded batches", lambda: padded
    padded.pads = False
    yield "in batches of equal length", lambda: padded
    padded.keeps_cache = False
    yield "without a cache, which is slow", lambda: padded


def read_outline(folder: Path, trusts: bool) -> NetworkConfig:
    """Refuse a model that transformers cannot build, without reading its weights."""
    with _as_startup_error():
        config = _read_config(folder, trusts)
        forget_quantization(config)
        return _outline(_empty_model(config, trusts))


def _read_config(folder: Path, trusts: bool) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusts)
    config._attn_implementation = config._experts_implementation = None  # config.json could name code on the Hub
    return config


def _empty_model(config: Any, trusts: bool) -> Any:
    kinds = ["Seq2SeqLM"] if config.is_encoder_decoder else ["ImageTextToText", "CausalLM", "Seq2SeqLM"]
    for auto in (getattr(transformers, f"AutoModelFor{kind}") for kind in kinds):
        if type(config) in auto._model_mapping or (trusts and auto.__name__ in getattr(config, "auto_map", {})):
            with torch.device("meta"):
                return auto.from_config(config, trust_remote_code=trusts)
    raise StartupError(f"transformers has no model of type {config.model_type!r} that makes text from text")


def _load_model(checkpoint: Checkpoint, trusts: bool, dtype: torch.dtype) -> Any:
    """From our reading of the files, so that nothing is unpickled and quantised layers come expanded."""
    transformers.logging.disable_progress_bar()
    folder = checkpoint.folder
    config = _read_config(folder, trusts)
    is_quantized = forget_quantization(config)
    kind = type(_empty_model(config, trusts))
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # or it reads ahead, and holds experts both apart and stacked
    weights = checkpoint.state_dict()
    model, report = kind.from_pretrained(None, config=config, state_dict=weights, dtype=dtype, output_loading_info=True)
    zeros = {name for name in report["missing_keys"] if name.endswith(".bias") and is_quantized}  # GPTQ leaves them out
    if missing := report["missing_keys"] - zeros:
        raise StartupError(f"The checkpoint has no tensor {min(missing)}")
    if (folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    elif config.is_encoder_decoder:  # older ones have it in config.json, and `config` drops it
        model.generation_config.forced_bos_token_id = read_json(folder / "config.json").get("forced_bos_token_id")
    return model


def _outline(model: Any) -> NetworkConfig:
    text, is_two = model.config.get_text_config(), model.config.is_encoder_decoder
    positions = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None) or 0
    usual = None if positions > 0 else PADDED_CONTEXT
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # past this, the longest of a batch would change the others' frequencies
        positions = rope["original_max_position_embeddings"]
    head, pad = model.get_output_embeddings(), getattr(text, "pad_token_id", None)
    vocab_size = getattr(head, "out_features", text.vocab_size)
    return NetworkConfig(
        model_type=model.config.model_type,
        vocab_size=vocab_size,
        hidden_size=model.get_input_embeddings().weight.shape[1],
        max_position_embeddings=(positions if positions > 0 else NO_LIMIT) * (1 + is_two),  # each side has its own
        usual_context=usual,
        is_encoder_decoder=is_two,
        pad_token_id=pad if pad in range(vocab_size) else None,
    )


def _own_logits(padded: Padded, text: list[int]) -> Tensor:
    """After each of the text's last three tokens. The last two count as generated."""
    model, ids = padded.model, torch.tensor([text], device=padded.model.device)
    inputs = {"input_ids": ids}
    if padded.config.is_encoder_decoder:
        inputs = {"input_ids": ids[:, :-2], "decoder_input_ids": ids.new_tensor([padded.opening + text[-2:]])}
    logits: Tensor = model(**inputs, use_cache=False).logits[0, -3:]
    return logits.float()


def _try_out(network: Fallback, texts: list[list[int]], expected: list[Tensor]) -> None:
    """Three prompts together, and two more steps, the second without the first sequence."""
    limits = pb.Limits(max_batch_size=3, max_batch_prefill_tokens=64, max_total_tokens=2 * PAGE_SIZE, num_pages=6)
    runner, info = Runner(network, limits), pb.InfoResponse(limits=limits)
    sequences = [Sequence(None, pb.Sequence(prompt_ids=text[:-2]), info) for text in texts]
    for step, members in enumerate([(0, 1, 2), (0, 1, 2), (1, 2)]):
        chunks = []
        for i in members:
            sequence, end = sequences[i], len(texts[i]) - 2 + step
            sequence.tokens, sequence.pages = array("i", texts[i][:end]), array("i", [i, i + 3])
            chunks.append(Chunk(sequence, 0, end - 1 if step else 0, end, draws=True))
        ours, theirs = runner.forward(chunks), torch.stack([expected[i][step] for i in members])
        is_drawable = theirs > -1e30
        spread = theirs.where(is_drawable, theirs.median()).std(1).mean()
        error = (ours - theirs)[is_drawable].square().mean().sqrt() / spread
        if not error <= TOLERANCE[network.kernels.dtype]:
            raise ValueError(f"its logits would be off by {error:.0%}")
