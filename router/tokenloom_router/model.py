"""The served model, as the dialects see it."""

import asyncio
import time
from collections.abc import Sequence
from pathlib import Path

from tokenloom_router.call import Call
from tokenloom_router.chat_template import load_chat_template
from tokenloom_router.queue import Queue
from tokenloom_router.request import Request, validate
from tokenloom_router.settings import RouterSettings
from tokenloom_router.shard_link import ShardLink
from tokenloom_text.files import read_json
from tokenloom_text.tokenizer import Tokenizer


class Model:
    def __init__(self, model_id: str, folder: Path, shard_address: str, settings: RouterSettings) -> None:
        self.id = model_id
        self.revision = folder.name if folder.parent.name == "snapshots" else None  # in the hub's cache
        self.created = int(time.time())
        self.settings = settings
        self.tokenizer = Tokenizer(folder)
        self.chat_template = load_chat_template(folder)
        self.generation_config = read_json(folder / "generation_config.json", required=False)
        self.link = ShardLink(shard_address)
        self.queue = Queue(self.link, settings.max_concurrent_requests)

    async def submit(self, requests: Sequence[Request]) -> Call:
        self.queue.check_room()  # before the work of tokenizing
        valid = await asyncio.to_thread(validate, requests, self.tokenizer, self.link.info, self.settings)
        return Call(valid, self.tokenizer, self.queue)
