"""What only the CPU back end has: its recorder, its threads and its libraries."""

import subprocess
import time
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from vllm_cann.backends.cpu import CpuBackend, KernelLibrary, runnable_levels
from vllm_cann.ops import NotRecordableError

NATIVE = {
    "arithmetic": lambda x, y: (x + y) * y - x / (y * y + 1) + 2 * -x,
    "broadcast": lambda x, y: x[:, :1] * y[0, 0] + x[..., :1],
    "transposed": lambda x, y: x.transpose(0, 2).contiguous() + y.permute(2, 1, 0),
    "rotate-half": lambda x, y: torch.cat((-x[..., 20:], y[..., :20]), dim=-1),
    "interleave": lambda x, y: torch.stack((x[..., 2::2], y[..., 1::2]), dim=-1).flatten(-2),
    "casts": lambda x, y: x.float().pow(2).add(1).rsqrt().to(torch.float16).to(x.dtype),
    "waves": lambda x, y: torch.cat([x.cos(), x.sin(), x.tanh(), x.sigmoid(), x.relu(), x**3]),
    "activations": lambda x, y: torch.cat(
        [functional.silu(x), functional.gelu(x), functional.gelu(x, approximate="tanh")]
    ),
    "layer-norm": lambda x, y: functional.layer_norm(x, (37,), y[0, 0], y[0, 1]),
    "mean": lambda x, y: x.mean(-1, keepdim=True) * y.mean(2)[..., None],
    "in-place": lambda x, y: x.clone().mul_(y).add_(1.5),
    "fresh-zeros": lambda x, y: torch.zeros_like(x).add_(y),
    "integers": lambda x, y: functional.embedding((torch.arange(2).int() + 1).long(), x[0]),
    "outer-product": lambda x, y: x[:, :, :1] @ y[:, :1],
}
THROUGH_PYTHON = {
    "aten._softmax.default": lambda x, y: (x + y).softmax(-1) * 2,
    "aten.add.Tensor": lambda x, y: torch.add(x, y, alpha=3),
    "aten.topk.default": lambda x, y: (x * 2).topk(3).values + 1,
    "aten.clamp_.default": lambda x, y: (x + y).clamp_(0, 1) + x,
    "aten.native_layer_norm.default": lambda x, y: functional.layer_norm(
        x[0, 0, :5], (5,), y[0, :, 0]
    ),
    "aten.div.Tensor_mode": lambda x, y: x.div(0.25, rounding_mode="floor"),
}


@pytest.fixture
def ops():
    return CpuBackend(KernelLibrary.installed(runnable_levels()[0]), threads=2)


def record_and_compare(ops, function, dtype):
    torch.manual_seed(0)
    x, y = torch.zeros(2, 3, 5, 37, dtype=dtype)
    recording = ops.capture(lambda: function(x, y))
    for _ in range(2):
        x.normal_(), y.normal_()
        torch.testing.assert_close(recording.replay(), function(x, y))
    return recording


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", NATIVE)
def test_torch_calls_replay_natively(ops, name, dtype):
    recording = record_and_compare(ops, NATIVE[name], dtype)
    assert len(recording.steps) == 1 and not recording.python_calls


@pytest.mark.parametrize("op", THROUGH_PYTHON)
def test_other_torch_calls_replay_through_python(ops, op):
    assert record_and_compare(ops, THROUGH_PYTHON[op], torch.float32).python_calls == {op: 1}


@pytest.mark.parametrize(
    "function", [lambda x: x * x.sum().item(), lambda x: x[x > 0], lambda x: x.nonzero()]
)
def test_what_depends_on_values_is_not_recorded(ops, function):
    x = torch.ones(4)
    with pytest.raises(NotRecordableError):
        ops.capture(lambda: function(x))
    assert ops.rms_norm(3 * x, None, 0).tolist() == [1] * 4  # and it is eager again


def test_layers_and_graphs_share_a_few_buffers(ops):
    x = torch.randn(64, 1024)

    def forward(rows):
        hidden = x[:rows]
        for _ in range(50):
            hidden = ops.rms_norm(hidden + 1, None, 1e-6)
        return hidden

    graphs = {rows: ops.capture(lambda rows=rows: forward(rows)) for rows in (64, 32, 1)}
    assert ops.graph_pool.nbytes <= 3 * x.nbytes
    for rows, graph in graphs.items():
        assert torch.equal(graph.replay(), forward(rows))


def test_an_index_out_of_range_is_an_error_not_a_crash(ops):
    table = ops.pack_weight(torch.ones(32, 8))
    for id in (-1, 32):
        with pytest.raises(IndexError, match="outside the embedding table"):
            ops.embedding(torch.tensor([id]), table)
        with pytest.raises(IndexError, match="outside the rope table"):
            ops.rope(torch.tensor([id]), table[:1], table[:1], 8, table, True)


def test_threads_go_to_sleep_and_wake_for_work(ops):
    def threads():
        tasks = Path("/proc/self/task").iterdir()
        return [task for task in tasks if (task / "comm").read_text() == "cann-kernels\n"]

    def run_time():
        return sum(int((task / "schedstat").read_text().split()[0]) for task in threads())

    x = torch.ones(512, 512)
    for _ in range(2):
        before = run_time()
        assert ops.linear(x, x, None).unique().tolist() == [512]
        deadline = time.monotonic() + 20
        while any("(sleeping)" not in (task / "status").read_text() for task in threads()):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        time.sleep(0.05)
        assert run_time() > before


def test_kernels_are_not_linked_to_torch(ops):
    maps = Path("/proc/self/maps").read_text().split()
    for library in {word for word in maps if "/_kernels/" in word}:
        needed = subprocess.check_output(["ldd", library], text=True)
        assert "libc.so" in needed and "torch" not in needed and "libc10" not in needed
    assert any("/_kernels/" in word for word in maps)


def test_a_product_too_large_for_the_heap_is_right_eagerly_and_replayed(ops):
    x, weight = torch.randn(257, 16), torch.randn(2**15, 16)
    packed = ops.pack_weight(weight)
    graph = ops.capture(lambda: ops.linear(x, packed, None))
    assert ops.graph_pool.owns(graph.output)
    for result in ops.linear(x, packed, None), graph.replay():
        assert torch.allclose(result, x @ weight.T, atol=1e-4)
