"""Turning off the checks on payloads, for the controls of tests that rely on them."""

from kvtier.tiers.codec import passes
from kvtier.tiers.codec.batches import Codec


def in_python(monkeypatch):
    monkeypatch.setattr(Codec, "_version", lambda _, function: getattr(function, "__wrapped__", function))


def with_every_checksum(monkeypatch, checksum=0):
    in_python(monkeypatch)
    monkeypatch.setattr(passes, "_checksum", lambda runs, seed: checksum)
