"""What belongs to the server as a whole, and to no model."""

from tokenloom_proto.errors import Overloaded
from tokenloom_proto.key_limits import Limiter
from tokenloom_proto.keys import KeyRing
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
        self.responses = ResponseStore(settings.max_response_store_memory, settings.response_store_expiration)
        self.sessions = Sessions()  # SageMaker's, which hold no tokens, and so serve for every model
        self.is_stopping = False
        self._num_body_bytes = 0

    @property
    def is_ready(self) -> bool:
        return not self.is_stopping and self.models.is_ready

    def hold_body_bytes(self, num_bytes: int) -> None:
        """Counts a piece of a body, and refuses if bodies now take too much. The caller must release it either way."""
        self._num_body_bytes += num_bytes
        limit = max(self.settings.max_body_memory, self.settings.payload_limit)  # one body of any allowed size fits
        if num_bytes and self._num_body_bytes > limit:
            raise Overloaded("Model is overloaded: the bodies of open requests fill --max-body-memory")

    def release_body_bytes(self, num_bytes: int) -> None:
        self._num_body_bytes -= num_bytes

    def begin_stopping(self) -> None:
        """New requests are refused from now on, and probes say so. Those that are open go on."""
        self.is_stopping = True

    def fail_open_requests(self) -> None:
        self.models.fail_all(STOPPING)
