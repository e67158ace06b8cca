"""The keys that a server takes. The router and the shards' gRPC ports each have a ring of the same keys."""

import asyncio
import hashlib
import logging
from collections.abc import Callable, Mapping

from tokenloom_proto.key_file import ADMIN, DEFAULT, BadKeyFile, Key, digest_of, parse_keys, read_content
from tokenloom_proto.settings import SharedServerSettings

log = logging.getLogger(__name__)

POLL_S = 0.5
GROUP_MARK = b"\xffgroup\xff"  # begins every salt that has been hashed. It is not UTF-8

Named = Mapping[str, Key]


class KeyRing:
    """Finds a key by its value, among --api-key, --admin-key and the last good contents of --api-keys-file.

    The file is opened by its path each time and compared by its contents, so it does not matter whether it was
    rewritten, renamed into place or reached through a link that has moved.
    """

    def __init__(self, settings: SharedServerSettings) -> None:
        """The launcher has checked the file. If it has broken since, none of its keys works until it is mended."""
        self._path = settings.api_keys_file
        self._of_flags = _keys_of_flags(settings)
        self._of_file: dict[bytes, Key] = {}
        self._named = _by_name(self._of_flags)  # all keys
        self._seen = self._read()
        self._applied = self._seen
        if self._path:
            self._apply(self._seen)

    def find(self, value: bytes) -> Key | None:
        """Returns the key with this value. It goes by a digest, so its timing says nothing of any value."""
        digest = digest_of(value)
        return self._of_flags.get(digest) or self._of_file.get(digest)

    def find_name(self, name: str) -> Key | None:
        return self._named.get(name)

    def has_name(self, name: str) -> bool:
        return name in self._named

    async def watch(self, on_change: Callable[[Named, Named], None] | None = None) -> None:
        """Follows the file until it is cancelled. `on_change` gets the file's keys as they were and as they are."""
        while self._path:
            await asyncio.sleep(POLL_S)
            before = self._of_file
            await asyncio.to_thread(self.poll)
            if on_change and self._of_file is not before:
                on_change(_by_name(before), _by_name(self._of_file))

    def poll(self) -> None:
        """Takes up a change once two polls in a row agree on it, since half of a file is often valid too."""
        content = self._read()
        if content == self._seen and content != self._applied:
            self._applied = content
            if self._apply(content):
                count = len(_by_name(self._of_file))
                log.info(f"Read {self._path} again: it has {count} named key{'' if count == 1 else 's'}")
        self._seen = content

    def _read(self) -> bytes | str:
        """Returns the file's contents, or else the problem as a string."""
        try:
            return read_content(self._path) if self._path else b""
        except BadKeyFile as error:
            return str(error)

    def _apply(self, content: bytes | str) -> bool:
        try:
            if isinstance(content, str):
                raise BadKeyFile(content)
            keys = parse_keys(content, self._of_flags)
        except BadKeyFile as error:
            outcome = "The last good keys stay in use" if self._of_file else "It gives no keys until it is mended"
            log.warning(f"--api-keys-file {self._path}: {error}. {outcome}.")
            return False
        self._named = _by_name(self._of_flags | keys)  # first, so a key that is found has a known name
        self._of_file = keys
        return True


def _by_name(keys: Mapping[bytes, Key]) -> Named:
    return {key.name: key for key in keys.values()}


def key_file_problems(settings: SharedServerSettings) -> list[str]:
    """Says why --api-keys-file cannot be used, if so. It leaves out the path, which may be a key given by mistake."""
    if settings.api_keys_file:
        try:
            parse_keys(read_content(settings.api_keys_file), _keys_of_flags(settings))
        except BadKeyFile as error:
            return [f"--api-keys-file: {error}"]
    return []


def _keys_of_flags(settings: SharedServerSettings) -> dict[bytes, Key]:
    """Returns --api-key and --admin-key by their digests. They share the prefix cache unless there is a key file."""
    values = {DEFAULT: settings.api_key, ADMIN: settings.admin_key}
    return {
        digest_of(value.encode()): Key(name, cache_group=name if settings.api_keys_file else "")
        for name, value in values.items()
        if value
    }


def salt_in_group(cache_group: str, cache_salt: bytes) -> bytes:
    """Returns the salt under which a key's sequence is cached, given the salt that its client chose.

    A client without a group keeps its salt, unless that looks like a group's. It may share a cache with those who have
    one, as when only the router was given the key file.
    """
    if not cache_group and not cache_salt.startswith(GROUP_MARK):
        return cache_salt
    return GROUP_MARK + hashlib.sha256(cache_group.encode() + b"\0" + cache_salt).digest()
