"""TGI's `/generate`, `/generate_stream` and `/`."""

from starlette.types import ASGIApp

from tokenloom_router.dialects.common.submitting import submit
from tokenloom_router.dialects.common.timing import timing_headers
from tokenloom_router.dialects.tgi.body import GenerateBody
from tokenloom_router.dialects.tgi.errors import errors_for
from tokenloom_router.dialects.tgi.reply import GenerationRenderer
from tokenloom_router.dialects.tgi.request import translate
from tokenloom_router.http.exchange import Exchange
from tokenloom_router.http.replies import EventStream, Json
from tokenloom_router.workers import off_loop


async def generate(exchange: Exchange) -> ASGIApp:
    body = await _parse(exchange)
    return await _answer(exchange, body, is_stream=False, is_root=False)


async def generate_stream(exchange: Exchange) -> ASGIApp:
    """Generate, with an event per token."""
    body = await _parse(exchange)
    return await _answer(exchange, body, is_stream=True, is_root=False)


async def root(exchange: Exchange) -> ASGIApp:
    """Only here does the body say whether to stream."""
    body = await _parse(exchange)
    return await _answer(exchange, body, is_stream=body.stream, is_root=True)


async def _parse(exchange: Exchange) -> GenerateBody:
    exchange.errors = errors_for(exchange)
    return await exchange.parse(GenerateBody)


async def _answer(exchange: Exchange, body: GenerateBody, is_stream: bool, is_root: bool) -> ASGIApp:
    model = exchange.model
    exchange.error_stream_end = b"" if is_stream else None
    translated = await off_loop(translate, body, model, is_stream, is_root)
    submission = await submit(exchange, [translated.request])
    renderer = GenerationRenderer(translated, model.tokenizer)
    info = model.require_info()
    headers = {"x-compute-type": f"{info.num_shards}-{info.device}", "x-compute-characters": str(len(body.inputs))}
    if is_stream:
        stream = EventStream(renderer.stream(submission), keeps_alive=not translated.compat.streams_are_terse)
        stream.headers |= headers
        return stream
    choices = await submission.finished()
    headers |= timing_headers(submission)

    def render() -> Json:
        reply = renderer.whole(choices)
        return Json([reply] if is_root and translated.compat.root_lists else reply, headers=headers)

    return await off_loop(render)
