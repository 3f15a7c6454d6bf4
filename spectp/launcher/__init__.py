"""Ranks on this machine, without torchrun: `remote`, `spawn`, `RankPool` and the command."""
