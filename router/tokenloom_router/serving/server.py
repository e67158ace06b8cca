"""What belongs to the server as a whole, and to no model."""

from tokenloom_proto.key_limits import Limiter
from tokenloom_proto.keys import KeyRing, Named
from tokenloom_router.memory_pool import MemoryPool
from tokenloom_router.serving.registry import Registry
from tokenloom_router.serving.response_store import ResponseStore
from tokenloom_router.serving.sessions import Sessions
from tokenloom_router.settings import RouterSettings

STOPPING = "The server is shutting down"


class Server:
    """Owns the listed models, the keys, the stored responses, the memory of open bodies, and whether it is stopping.

    Whatever depends on a tokenizer or on shards is the model's.
    """

    def __init__(self, settings: RouterSettings, models: Registry) -> None:
        self.settings = settings
        self.models = models
        self.keys = KeyRing(settings)
        self.limiter = Limiter()
        self.responses = ResponseStore(
            settings.max_response_store_memory,
            settings.response_store_expiration,
            evicts_by_owner=bool(settings.api_keys_file),
        )
        self.sessions = Sessions()  # SageMaker's, which hold no tokens, and so serve for every model
        self.is_stopping = False
        self.body_memory = MemoryPool(max(settings.max_body_memory, settings.payload_limit))  # any one body fits

    @property
    def is_ready(self) -> bool:
        return not self.is_stopping and self.models.is_ready

    async def follow_key_file(self) -> None:
        """Runs until it is cancelled. A changed limit applies to open requests, and a removed name's are ended."""

        def on_change(before: Named, after: Named) -> None:
            for key in after.values():
                self.limiter.account(key)
            for name in before.keys() - after.keys():
                for listed in self.models:
                    if listed.served:
                        listed.served.abort(tenant=name)

        await self.keys.watch(on_change)

    def begin_stopping(self) -> None:
        """New requests are refused from now on, and probes say so. Those that are open go on."""
        self.is_stopping = True

    def fail_open_requests(self) -> None:
        self.models.fail_all(STOPPING)
