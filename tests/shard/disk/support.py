"""Starts an engine anew over a folder, as a restart would, without loading its model again."""

from dataclasses import replace

from tests.support.engines import answer, generate, replanned
from tokenloom_shard.disk.page_store import open_folder

NO_LIMIT = 10**12


def restarted(loaded, folder, most_bytes=NO_LIMIT, batch_frames=None, **limits):
    """`loaded` must have been given a `prefix_cache_dir`. No rank's memory keeps anything of an earlier engine."""
    store = loaded.disk.store.for_weights(loaded.info.fingerprint)
    store = replace(store, folder=open_folder(folder, most_bytes), batch_frames=batch_frames or store.batch_frames)
    engine = replanned(loaded, store=store, **{"num_pages": min(128, loaded.info.limits.num_pages)} | limits)
    engine.commands.clear_frames(list(range(engine.planner.cache.pool.num_frames)))
    return engine


def served(engine, *requests):
    """The outputs, once their pages are on disk and none is held."""
    outputs = generate(engine, requests)
    engine.finish_saving(60)
    assert engine.disk.writes.is_done
    assert engine.load().used_pages == 0
    return outputs


def answers(outputs):
    return [answer(output) for output in outputs]


def cold(loaded, *requests):
    return answers(generate(replanned(loaded, prefix_caching=False), requests))


def cached(outputs):
    return [output.cached_tokens for output in outputs]


def entries(folder):
    """The most recently used first, which within a prefix is its order."""
    return sorted(folder.glob("*/[0-9a-f]*.page"), key=lambda path: -path.lstat().st_mtime_ns)


def total_bytes(folder):
    return sum(path.stat().st_size for path in entries(folder))
