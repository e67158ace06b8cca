"""The loop of every rank but the first."""

import contextlib

import torch

from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.internal.ranks_pb2 import RankCommand
from tokenloom_shard.engine.commands import RankCommands
from tokenloom_shard.runner.runner import Runner


@torch.inference_mode()
def follow(runner: Runner, commands: RankCommands) -> None:
    """Take part in rank 0's steps and commands until it dismisses this rank. A follower decides nothing."""
    while True:
        if runner.follow():
            continue
        command = RankCommand.FromString(runner.network.group.broadcast_bytes(b""))
        if command.dismiss:
            return
        with contextlib.suppress(InvalidRequest):  # rank 0 has the same error, and reports it
            _obey(command, commands)


def _obey(command: RankCommand, commands: RankCommands) -> None:
    match command.WhichOneof("kind"):
        case "update_weights":
            commands.update_weights(command.update_weights)
        case "read_adapter":
            commands.read_adapter(command.read_adapter)
        case "drop_adapter":
            commands.drop_adapter(command.drop_adapter)
        case "read_frames":
            frames = command.read_frames
            commands.read_frames(list(frames.indices), list(frames.parts), frames.by_frame)
        case "write_frames":
            commands.write_frames(list(command.write_frames.indices), by_frame=command.write_frames.by_frame)
        case "clear_frames":
            commands.clear_frames(list(command.clear_frames.indices))
        case "check_weights":
            commands.check_weights(command.check_weights.seconds, command.check_weights.is_first)
        case "verify_packed_weights":
            commands.verify_packed_weights()
        case other:
            raise AssertionError(f"Rank 0 sent a command that this rank does not know: {other}")
