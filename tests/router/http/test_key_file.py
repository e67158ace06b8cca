"""The key file as people write it, and a ring that follows it."""

import codecs
import json
import logging
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenloom_launcher.flags.reading import Flags
from tokenloom_proto.errors import StartupError
from tokenloom_proto.key_file import BadKeyFile, Key, digest_of, parse_keys
from tokenloom_proto.keys import KeyRing, salt_in_group
from tokenloom_proto.settings import SharedServerSettings

TEXT = """\
# The team's keys, kept by Zoë
alice: s3cret-a  # since May
bob:
  key: [s3cret-b, "s3cret,c"]
  max_open_requests: 2
  tokens_per_minute: 60000
  crosses_priority: true
  cache_group: alice
"""
ALICE = Key("alice", cache_group="alice")
BOB = Key("bob", max_open_requests=2, tokens_per_minute=60000, crosses_priority=True, cache_group="alice")
AS_JSON = {
    "alice": "s3cret-a",
    "bob": {
        "key": ["s3cret-b", "s3cret,c"],
        "max_open_requests": 2,
        "tokens_per_minute": 60000,
        "crosses_priority": True,
        "cache_group": "alice",
    },
}
SAVED = {
    "plain": TEXT.encode(),
    "windows": codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode(),
    "powershell": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "latin-1": TEXT.encode("latin-1"),
    "tabs": TEXT.replace("\n  ", "\n\t").replace(": ", ":\t").encode(),
    "pasted": TEXT.replace(" ", "\N{NO-BREAK SPACE}").rstrip().encode(),
    "spaced": ("---\n" + TEXT.replace("\n", "  \n\n")).encode(),
    "dashes": TEXT.replace("_", "-").replace("60000", "60,000").replace("true", "Yes").encode(),
    "json": json.dumps(AS_JSON, indent="\t").encode(),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_means_the_same_however_it_was_saved(way):
    expected = {b"s3cret-a": ALICE, b"s3cret-b": BOB, b"s3cret,c": BOB}
    assert parse_keys(SAVED[way], {}) == {digest_of(value): key for value, key in expected.items()}


def test_an_entry_takes_the_fields_of_another_unless_it_has_its_own():
    text = """
    a: &small {key: x, max_open_requests: 2, tokens_per_minute: 100}
    b: &large {tokens_per_minute: 900, <<: *small, key: y}
    CustomerSupportChatbotProduction: {<<: *large, key: z, cache_group: c}
    """
    last = parse_keys(text.encode(), {})[digest_of(b"z")]
    assert last == Key("CustomerSupportChatbotProduction", 2, 900, cache_group="c")


@pytest.mark.parametrize("value", ["0123", "1e5", "no", "2026-13-01", "a#b", "a:b", "Zm9v+/==", "12:30"])
def test_a_key_is_the_text_that_was_typed(value):
    assert parse_keys(f"alice: {value}".encode(), {}) == {digest_of(value.encode()): ALICE}


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "it is empty"),
        ("# none yet\n", "it is empty"),
        ("s3cret\ns3cret2\n", "line 1: write each key as `name: key`"),
        ("alice=s3cret", "line 1: write each key"),
        ("- name: alice\n  key: s3cret", "line 1: write each key"),
        ("a: x\nb:s3cret\nc: y", "line 2: this is not YAML"),
        ("a: x\nb: 's3cret\nc: y", "line 2: this is not YAML"),
        ("a: x\nb: *s3cret", "line 2: this is not YAML"),
        ("a: x\nb: \0s3cret", "line 2: this is not text"),
        ('a: "\\UFFFFFFFFs3cret"', "not YAML"),
        ("a: " + "[" * 900, "not YAML"),
        ("a: x\nb: !s3cret", "line 2: the key is missing"),
        ("a: x\nb: #s3cret", "line 2: the key is missing"),
        ("a: Bearer s3cret", "line 1: a key has up to"),
        ("a: “s3cret”", "line 1: a key has up to"),
        ("a: ${s3cret}", "line 1: this looks like a placeholder"),
        ("a: s3cret,s3cret2", "line 1: this key has a comma"),
        ("a: []", "line 1: the list of keys is empty"),
        ("sk-s3cret-0123456789: alice", "line 1: this name looks like a key"),
        ("Qs3cretXbWkPzRmTnVyLhGdJ: alice", "line 1: this name looks like a key"),
        ("a: &a {key: s3cret, <<: *a}", "line 1: `<<` takes the fields of one other name"),
        ("a: s3cret\ns3cret: b", "line 2: this name is also a key"),
        ("a: s3cret\nb: s3cret", "line 2: this key already has another name, on line 1"),
        ("a: s3cret\na: s3cret2", "line 2: this name is already on line 1"),
        ("a: x\nb: s3cret-flag", "line 2: this key is also --api-key"),
        ("admin: s3cret", "line 1: the names `default` and `admin`"),
        ("a: s3cret\ntokens_per_minute: 5", "line 2: `tokens_per_minute` is a field"),
        ("a:\n  tokens_per_minute: 5", "line 1: this name has no `key`"),
        ("a:\n  key: x\n  s3cret: 5", "line 3: a key has no such field"),
        ("a:\n  key: x\n  token_per_min: 5", "did you mean `tokens_per_minute`"),
        *[
            (f"a:\n  key: x\n  tokens_per_minute: {n}", "line 3: a limit is")
            for n in ("0", "-1", "1.000", "", "s3cret")
        ],
        ("a:\n  key: x\n  crosses_priority: s3cret", "line 3: this must be true or false"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named_by_its_line_and_never_quoted(text, problem):
    with pytest.raises(BadKeyFile) as raised:
        parse_keys(text.encode(), {digest_of(b"s3cret-flag"): Key("default")})
    assert problem in str(raised.value)
    assert "s3cret" not in str(raised.value)


@given(st.integers(0, len(TEXT)), st.integers(0, 8), st.text("\n\t\0 :-[]{}&*!|>'\"%@?#,\\", max_size=3))
def test_no_damage_crashes_the_reader_or_shows_a_key(start, length, inserted):
    try:
        parse_keys((TEXT[:start] + inserted + TEXT[start + length :]).encode(), {})
    except BadKeyFile as error:
        assert "cret" not in str(error)


def names(ring, *values):
    ring.poll()
    ring.poll()
    return [key and key.name for key in map(ring.find, values)]


def test_a_ring_follows_rewrites_renames_and_swapped_links(tmp_path):
    def publish(version, text):  # as Kubernetes updates a mounted secret
        (tmp_path / version).mkdir()
        (tmp_path / version / "keys.yaml").write_text(text)
        (tmp_path / "..new").symlink_to(version)
        (tmp_path / "..new").replace(tmp_path / "..data")

    path = tmp_path / "keys.yaml"
    publish("1", "alice: old")
    path.symlink_to("..data/keys.yaml")
    ring = KeyRing(SharedServerSettings(api_keys_file=path, api_key="literal"))
    assert names(ring, b"old", b"new", b"literal") == ["alice", None, "default"]
    publish("2", "alice: [old, new]")
    assert names(ring, b"old", b"new") == ["alice", "alice"]
    (tmp_path / "saved").write_text("alice: new")
    (tmp_path / "saved").replace(path)
    assert names(ring, b"old", b"new") == [None, "alice"]
    before = path.stat()
    path.write_text("alice: wen")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert names(ring, b"new", b"wen") == [None, "alice"]
    path.write_text("{}")
    assert names(ring, b"wen", b"literal") == [None, "default"]


def test_a_broken_or_half_written_file_keeps_the_last_good_keys(tmp_path, caplog):
    path = tmp_path / "keys.yaml"
    path.write_text("alice: s3cret")
    ring = KeyRing(SharedServerSettings(api_keys_file=path))
    path.write_text("alice: s")  # valid, but seen only once
    ring.poll()
    assert (ring.find(b"s"), ring.find(b"s3cret")) == (None, ALICE)
    for damage in (lambda: path.write_text(""), lambda: path.write_text("alice: 's3cret"), path.unlink, path.mkdir):
        caplog.clear()
        damage()
        assert names(ring, b"s3cret") == names(ring, b"s3cret") == ["alice"]
        (record,) = caplog.records
        assert (record.levelno, "The last good keys stay in use" in record.message) == (logging.WARNING, True)
        assert "s3cret" not in record.message

    late = KeyRing(SharedServerSettings(api_keys_file=path))  # as in a shard that restarts now
    assert late.find(b"s3cret") is None
    path.rmdir()
    path.write_text("bob: s3cret")
    assert names(ring, b"s3cret") == names(late, b"s3cret") == ["bob"]


def test_a_bad_file_stops_the_start_and_no_setting_shows_a_key(tmp_path):
    (tmp_path / "keys.yaml").write_text("alice: x\nbob: s3cret s3cret")
    (tmp_path / "config.yaml").write_text("api-keys-file:")
    for words, problem in [
        (["--api-keys-file", tmp_path / "keys.yaml"], "--api-keys-file: line 2"),
        (["--api-keys-file", "s3cret"], "it cannot be read"),
        (["--api-keys-file", ""], "not a regular file"),
        (["--config", tmp_path / "config.yaml"], "must be the path"),
        (["--api-key", "s3cret\udcff"], "--api-key is not valid"),
    ]:
        with pytest.raises(StartupError, match=problem) as raised:
            Flags(list(map(str, words)), {}).settings()
        assert "s3cret" not in str(raised.value)
    assert "s3cret" not in repr(Flags(["--api-key", "s3cret", "--admin-key", "s3cret2"], {}).settings())


def test_without_a_key_file_salts_are_as_they_were_sent():
    ring = KeyRing(SharedServerSettings(api_key="a", admin_key="b"))
    assert [salt_in_group(ring.find(value).cache_group, b"salt") for value in (b"a", b"b")] == [b"salt", b"salt"]
