"""Decides what each step computes and who holds the KV cache. It is plain data: no tensors, sockets or clock.

Start at `planner.py`. It takes the sequences in the order of `tokenloom_proto/shares.py`, gives them pages or preempts
them (`running.py`, `claims.py`), and cuts their tokens into chunks (`chunk.py`) within a step's limits
(`step_budget.py`). `walk.py` does that for one step.

All page arithmetic is behind `cache_manager.py`, which draws on one pool (`pages.py`) for every kind of layer
(`cache_specs.py`, `cache_layout.py`). `states.py` is its part for recurrent layers, and `page_names.py` for the disk.
"""
