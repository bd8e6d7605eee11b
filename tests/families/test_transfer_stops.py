"""A read that has failed writes nothing afterwards, so its blocks may go to another request."""

import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch

from tests.families.cases import runs
from vllm_cann.transfer.block_mapping import Copy
from vllm_cann.transfer.protocol import Address, AgentMetadata, Layer, Pages, Slice
from vllm_cann.transfer.transports import LocalKVRegions, RemoteKVRegions
from vllm_cann.transfer.transports.mooncake import Mooncake
from vllm_cann.transfer.wire import TransferError

_BLOCKS, _BLOCK_BYTES = 64, 2**17


@runs(on="cpu")
def test_mooncake_writes_nothing_after_a_read_has_timed_out(nodes):
    nodes[0].run(sys.executable, "-m", __name__, seconds=200)


def _mooncake_with(cache):
    options = SimpleNamespace(host="127.0.0.1", link_seconds=1, mooncake_protocol="tcp")
    options.mooncake_name = lambda host, rank: host
    pages = Pages(cache.data_ptr(), _BLOCKS, 1, _BLOCK_BYTES)
    layer = Layer(0, 0, 1, "uint8", False, (pages,))
    return Mooncake(LocalKVRegions(options, None, 0, {"layer": layer}, {"layer": [cache]}))


def _shape_loopback(*words):
    subprocess.run(["tc", "qdisc", *words], check=True, timeout=30)


def _read_over_a_slow_link():
    """On a node. The library gives up after 5 s, while the bytes still flow."""
    ours = torch.zeros(_BLOCKS, _BLOCK_BYTES, dtype=torch.uint8)
    prefiller, decoder = _mooncake_with(torch.ones_like(ours)), _mooncake_with(ours)
    card = AgentMetadata(Address("", 1), {}, prefiller.endpoint, prefiller.regions.layers)
    blocks = [*range(_BLOCKS)]
    copies = [Copy(Slice("layer", 0, 1, blocks), 0, blocks[::-1])]
    subprocess.run(["ip", "link", "set", "lo", "mtu", "1500"], check=True, timeout=30)
    _shape_loopback(
        "add", "dev", "lo", "root", "tbf", "rate", "2mbit", "burst", "32k", "latency", "200ms"
    )
    with pytest.raises(TransferError, match="could not read"):
        decoder.read(RemoteKVRegions(card, None, ""), copies)
    assert ours.any() and not ours.all()
    ours.zero_()
    _shape_loopback("del", "dev", "lo", "root")
    time.sleep(1)
    assert not ours.any()
    decoder.read(RemoteKVRegions(card, None, ""), copies)
    assert ours.all() and not decoder.fault


if __name__ == "__main__":
    _read_over_a_slow_link()
