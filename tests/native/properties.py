"""What must hold for any shape. Most are the conformance suite's checks, with drawn arguments."""

import math
import random
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch.nn import functional

from vllm_cann.backends.cpu.collectives import HEADER_BYTES, SharedMemoryCollectives
from vllm_cann.hardware.mla import IndexerShape, MLAShape
from vllm_cann.ops import INT8_DYNAMIC, AttentionOptions
from vllm_cann.ops.conformance import attention, encoders, indexer, layers, lora, mamba, mla, quant
from vllm_cann.ops.conformance.layers import GATED_ACTIVATIONS
from vllm_cann.ops.conformance.trial import Trial, assert_equal, assert_unrounded
from vllm_cann.ops.moe import Routing

DTYPES = torch.bfloat16, torch.float16, torch.float32
THREADS = 1, 2, 3, 5, 8
PROPERTIES = {}


class Draw(Trial):
    """Seeds in a row go through every type and count of threads. The rest is chance."""

    def __init__(self, backend, name, seed):
        super().__init__(backend, DTYPES[seed % len(DTYPES)])
        self.seed, self._chance = seed, random.Random(f"{name} {seed}")
        self.generator.manual_seed(self._chance.getrandbits(32))
        backend.launch("use_threads", THREADS[seed % len(THREADS)])

    def pick(self, *choices):
        return self._chance.choice(choices)

    def between(self, least, most):
        return self._chance.randint(least, most)

    def size(self, *edges, least=1):
        """Small, or next to a vector's width, or to one of the kernel's own edges."""
        near = self.pick(*self.pick((2, 4, 6, 8), (16, 32, 48), edges or (64,)))
        return max(least, near + self.pick(-2, -1, -1, 0, 0, 1, 1, 3))

    def rows(self, *edges):
        return self.pick(0, 1, *(self.size(*edges) for _ in range(6)))

    def integers(self, limit, *shape):
        return torch.randint(limit, shape, generator=self.generator)

    def spaced(self, values):
        """The same values, with NaNs between their rows unless these are left dense."""
        before, after = self.pick((0, 0), (0, 1), (3, 2), (16, 16))
        rows = functional.pad(values.flatten(1), (before, after), value=torch.nan)
        return rows[:, before : rows.shape[1] - after].view(values.shape)


def check(backend, name, seeds):
    for seed in seeds:
        try:
            with torch.inference_mode():
                PROPERTIES[name](Draw(backend, name, seed))
        except Exception as error:
            error.add_note(f"in {name}, with seed {seed}")
            raise
        backend.library.forget_calls()


def holds(function):
    PROPERTIES[function.__name__] = function
    return function


@holds
def linear(draw):
    """One of the three sizes may be large."""
    sizes = [draw.rows(), draw.size(), draw.size()]
    large = draw.between(0, 2)
    sizes[large] = draw.size(*((96, 192, 768), (64, 256, 512), (256, 512, 1024))[large])
    rows, columns, depth = sizes
    weight, x = draw.random(columns, depth, scale=depth**-0.5), draw.random(rows, depth)
    bias, dtype = draw.pick(None, draw.random(columns)), draw.pick(None, torch.float32)
    x, ops = draw.spaced(x), draw.backend
    whole = ops.linear(x, packed := ops.pack_weight(weight), bias, dtype)
    draw.assert_close(whole, draw.reference.linear(x, weight, bias, dtype))
    for count in {0, 1, min(rows, draw.between(2, 9))}:
        assert_equal(ops.linear(x[:count], packed, bias, dtype), whole[:count])


@holds
def every_tile(draw):
    """Each height meets each count of panels up to 4, in floats and in each form of integers."""
    ops, columns = draw.backend, 16 * (1 + draw.seed % 4) - draw.pick(0, 0, 5)
    ops.launch("use_threads", 1)  # or the panels would be shared out
    x, weight = draw.random(9, 64), draw.random(columns, 64, scale=0.125)
    packed, expected = ops.pack_weight(weight), draw.reference.linear(x, weight, None)
    for rows in range(1, 10):
        draw.assert_close(ops.linear(x[:rows], packed, None), expected[:rows])
    for name in "w8a8", "w4a8":
        _check_quantized(draw, quant.KINDS[name].weight(draw, columns, 64), x, range(1, 10))


@holds
def tall_tiles(draw):
    """A matrix unit takes 16 or 32 rows at once, and a long depth comes to it in chunks."""
    ops, columns, heights = draw.backend, 16 * (1 + draw.seed % 5), (1, 15, 16, 17, 32, 33)
    ops.launch("use_threads", 1)
    deep = 1100 + 4 * (draw.seed % 2)  # a multiple of 8 is stored in 12 bits
    for x, outputs in (draw.random(65, draw.size(64)), columns), (draw.random(17, deep), 16):
        weight = draw.random(outputs, x.shape[1], scale=x.shape[1] ** -0.5)
        whole = ops.linear(x, packed := ops.pack_weight(weight), None, torch.float32)
        assert_unrounded(whole, draw.reference.linear(x, weight, None, torch.float32))
        for rows in heights:
            assert_equal(ops.linear(x[-rows:], packed, None, torch.float32), whole[-rows:])
    kind, depth = _kind_and_depth(draw, [k for k in quant.KINDS.values() if k.input_spec])
    _check_quantized(draw, kind.weight(draw, columns, depth), draw.random(65, depth), heights)


@holds
def packing(draw):
    rows, depth = draw.size(256), draw.size()
    layers.packing(max(rows, 2), depth, draw)
    table, ids = draw.random(rows, depth), draw.integers(rows, draw.rows(300))
    draw.compare(lambda ops: ops.embedding(ids, ops.pack_weight(table)), roundings=0)


@holds
def compressed_weights(draw):
    """Outliers are exceptions to the table. The last rows may be too few for a panel."""
    ops, columns, depth = draw.backend, draw.size(least=33), 8 * draw.size(least=16)
    weight, x = draw.random(columns, depth).bfloat16(), draw.random(50, depth).bfloat16()
    weight.view(-1)[draw.integers(weight.numel(), draw.size())] *= 2**20
    ops.pack_panels(plain := torch.empty_like(weight), weight)
    packed = ops.pack_weight(weight)
    assert_equal(ops.unpack_weight(packed), weight)
    for rows in draw.between(1, 8), draw.between(9, 16), draw.between(17, 50):
        expected = ops.linear(x[:rows], plain, None, torch.float32)
        assert_equal(ops.linear(x[:rows], packed, None, torch.float32), expected)


def _kind_and_depth(draw, kinds):
    """Seeds in a row go through the kinds."""
    kind = kinds[draw.seed % len(kinds)]
    if kind.group_size:
        kind = replace(kind, group_size=32 * draw.pick(1, 2, 3, 4, 6, 8))
        return kind, kind.group_size * draw.pick(1, 2, 3, 5)
    return kind, draw.size(64, 128, 160, 288)


def _check_quantized(draw, weight, x, counts):
    ops, plain = draw.backend, draw.reference.pack_quantized(weight, draw.dtype)
    if weight.input_spec == INT8_DYNAMIC:
        # How it rounds is the level's choice. No step is coarser than 1/30 of the largest input.
        exact = draw.reference.linear(x, plain.matrix, weight.bias, torch.float32)
        step = x.float().abs().amax(1, keepdim=True) / 30
        noise = step * plain.matrix.norm(dim=1) / math.sqrt(12)
    packed, x = ops.pack_quantized(weight, draw.dtype), draw.spaced(x)
    whole = ops.quantized_linear(x, packed, torch.float32)
    if weight.input_spec == INT8_DYNAMIC:
        assert ((whole - exact).abs() <= 5 * noise + 1e-5).all()
    else:
        expected = draw.reference.quantized_linear(x, plain, torch.float32)
        torch.testing.assert_close(whole, expected, rtol=1e-4, atol=1e-4)
    for count in counts:
        assert_equal(ops.quantized_linear(x[:count], packed), whole[:count].to(draw.dtype))


@holds
def quantized_linear(draw):
    kind, depth = _kind_and_depth(draw, list(quant.KINDS.values()))
    rows, columns = draw.pick(
        (draw.rows(96, 128, 1024), draw.size()), (draw.rows(), draw.size(64, 384, 768))
    )
    x = draw.random(rows, depth, scale=0.5)
    x[-1:] *= draw.pick(0, 8)
    _check_quantized(draw, kind.weight(draw, columns, depth), x, (0, 1, draw.between(2, 9)))


@holds
def largest_integers(draw):
    """The longest runs that are summed in integers, and no sum overflows."""
    kind, depth = quant.KINDS[draw.pick("w8a8", "w4a8")], draw.size(32 * 1024, 2048)
    weight, half = kind.weight(draw, 2, depth), 2 ** (kind.bits - 1)
    weight.values[0], weight.values[1] = -half, half - 1
    x = torch.tensor([[1.0], [-1.0]], dtype=draw.dtype).repeat(1, depth)
    result = draw.backend.quantized_linear(x, draw.backend.pack_quantized(weight, draw.dtype))
    expected = x[:, :1] * (weight.values.sum(1) * weight.scales[:, 0]) + weight.bias
    draw.assert_close(result, expected.to(draw.dtype), roundings=2)


@holds
def norms(draw):
    shape = draw.rows(), *draw.pick((), (draw.between(1, 5),)), draw.size(256, 1024)
    x, residual = draw.spaced(draw.random(*shape)), draw.spaced(draw.random(*shape))
    weight = draw.pick(None, draw.random(shape[-1]).to(draw.pick(*DTYPES)))
    draw.compare(lambda ops: ops.rms_norm(x, weight, 0.01), roundings=2)
    draw.compare(lambda ops: ops.add_rms_norm(x, residual, weight, 0.01), roundings=2)


@holds
def gated_norm(draw):
    shape, first = (draw.rows(), draw.between(1, 4), draw.size(256)), draw.pick(False, True)
    x, gate = draw.spaced(draw.random(*shape)), draw.spaced(draw.random(*shape))
    weight = draw.random(*shape[draw.pick(1, 2) :])
    draw.compare(lambda ops: ops.mamba.gated_norm(x, gate, weight, 0.01, first), roundings=2)


@holds
def rope(draw):
    tokens, pairs, halves = draw.rows(200), draw.size(), draw.pick(False, True)
    size, table = 2 * pairs + draw.pick(0, 0, 1, 6), draw.random(7, 2 * pairs, scale=0.5)
    query, key = (draw.spaced(draw.random(tokens, size * draw.between(1, 3))) for _ in range(2))
    positions, axes = draw.pick(
        (draw.integers(7, tokens), None), (draw.integers(7, 3, tokens), draw.integers(3, pairs))
    )
    draw.compare(lambda ops: ops.rope(positions, query, key, size, table, halves, axes), 2)


@holds
def swiglu(draw):
    x = draw.spaced(draw.random(draw.rows(), 2 * draw.size(256, 1024), scale=draw.pick(1, 30)))
    draw.compare(lambda ops: ops.swiglu(x), roundings=2)


@holds
def gated_activation(draw):
    x = draw.spaced(draw.random(draw.rows(), 2 * draw.size(256, 1024), scale=draw.pick(1, 30)))
    activation = draw.pick(*GATED_ACTIVATIONS.values())
    draw.compare(lambda ops: ops.gated_activation(x, activation), roundings=4)


@holds
def expert_biases(draw):
    counts, size = draw.integers(9, draw.size()), draw.size(256)
    rows, bias = draw.random(int(counts.sum()) + 1, size), draw.random(len(counts), size)
    draw.compare(lambda ops: ops.moe.add_bias(rows.clone(), bias, counts), roundings=2)


def _steps(draw, *edges):
    """For four requests, of which one gets long: prompts, a mixed step, and decoding."""
    first = draw.pick([draw.size(*edges), 0, 1, 2], [0, 3, draw.size(*edges), 0])
    return first, [draw.pick(0, 1, 2, 9), 1, draw.size(), 0], [1, 1, 1, draw.pick(0, 1)]


@holds
def paged_attention(draw):
    kv_heads = draw.between(1, 2)
    shape = attention.Shape(
        heads=kv_heads * draw.pick(1, 1, 2, 3, 5),
        kv_heads=kv_heads,
        head_size=draw.size(),
        block_size=draw.pick(16, 16, 32, 48, 80),
        window=draw.pick(None, draw.size()),
        soft_cap=draw.pick(None, 3.0),
        alibi=draw.pick(False, True),
        cache_offset=draw.pick(0, 11) if draw.seed % 4 == 3 else None,
    )
    attention.attention(shape, draw, _steps(draw, 64, 96))


@holds
def paged_attention_with_sinks_or_in_both_directions(draw):
    kv_heads = draw.between(1, 2)
    shape = attention.Shape(
        heads=kv_heads * draw.pick(1, 2, 5),
        kv_heads=kv_heads,
        head_size=draw.size(),
        block_size=draw.pick(16, 48, 64),
        window=draw.pick(None, draw.size()),
        is_causal=draw.pick(False, False, True),
        has_two_sided_window=draw.pick(False, True),
        sinks=draw.pick(False, True),
        stores_apart=draw.pick(False, True),
        has_images=draw.pick(False, True),
    )
    attention.attention(shape, draw, _steps(draw, 64, 96))


@holds
def attention_does_not_depend_on_its_chunks(draw):
    """Large values cancel in every three tokens, so that any other order of a sum shows."""
    ops, options = draw.backend, AttentionOptions(0.2, None, None)
    shape = attention.Shape(draw.between(1, 3), 1, draw.size(), draw.pick(16, 48, 128))
    query, key, value = (draw.random(81, n, shape.head_size) for n in (shape.heads, 1, 1))
    key = key[:27].repeat_interleave(3, 0)
    value[0::3], value[2::3] = 2**14, -(2**14)
    block_table = torch.arange(1, 7)[None]

    def in_chunks(*ends):
        cache, out = shape.cache(ops, 7, options, draw.dtype), torch.empty_like(query)
        for start, end in pairwise((0, *ends)):
            sizes = [end - start], [end], block_table, shape.block_size
            inputs = (x[start:end] for x in (query, key, value))
            ops.attention(
                *inputs, cache, attention.make_metadata(ops, *sizes, 0), options, out[start:end]
            )
        return out

    assert_equal(in_chunks(3, 9, 33, 38, 39, 68, 69, 81), in_chunks(81))


@holds
def attention_does_not_depend_on_who_takes_a_partition(draw):
    """With several threads, each 512 keys of a decode step are a task. In a prompt they are not."""
    ops, tokens = draw.backend, draw.size(1024, least=514)
    options = AttentionOptions(0.2, draw.pick(None, 200, 600), None)
    shape = attention.Shape(draw.between(1, 2), 1, draw.pick(3, 16), 128)
    inputs = [draw.random(tokens, n, shape.head_size) for n in (shape.heads, 1, 1)]
    block_table = torch.arange(1, 10)[None]
    cache = shape.cache(ops, 10, options, draw.dtype)

    def last(count):
        batch = attention.make_metadata(ops, [count], [tokens], block_table, 128, 0)
        query, key, value = (x[-count:] for x in inputs)
        ops.attention(query, key, value, cache, batch, options, out := torch.empty_like(query))
        return out

    whole = last(tokens)
    for count in 1, 8, 9:
        assert_equal(last(count), whole[-count:])


@holds
def more_heads_than_a_task_has_rows(draw):
    shape = attention.Shape(heads=draw.size(least=193), kv_heads=1, head_size=3, block_size=16)
    attention.attention(shape, draw, [[2, 0, 1, 3]])


@holds
def latent_attention(draw):
    sizes = (16 * draw.pick(1, 1, 2, 3) for _ in range(4))
    heads, edges = draw.pick((1, (256, 512)), (2, (64, 256)), (3, (96,)), (7, ()), (17, ()))
    mla.attention(MLAShape(heads, *sizes), draw.pick(16, 48), _steps(draw, *edges), draw)


@holds
def sparse_attention(draw):
    is_int8 = draw.seed % 4 == 1
    rank = draw.pick(128, 256) if is_int8 else 16 * draw.between(1, 3)
    shape = MLAShape(draw.pick(1, 2, 7, 17), rank, *(16 * draw.between(1, 2) for _ in range(3)))
    sparsity = mla.Sparsity(draw.size(64, 256), is_int8)
    mla.attention(shape, draw.pick(16, 48), _steps(draw, 64, 280), draw, sparsity=sparsity)


@holds
def selection(draw):
    topk = draw.pick(draw.size(), draw.size(), 1020)  # the last leaves few tokens to score
    shape = IndexerShape(draw.pick(1, 2, 7, 17), 16 * draw.between(1, 4), topk)
    steps = _steps(draw, *((1024,) if topk > 100 else (64, 96)))
    indexer.selection(shape, draw.pick(16, 48, 80), steps, draw, is_int8=draw.seed % 4 == 1)


@holds
def encoder_attention(draw):
    kv_heads, window = draw.between(1, 2), draw.pick(None, draw.size())
    spans = *(draw.pick(0, 1, draw.size()) for _ in range(draw.between(0, 3))), draw.rows(96, 256)
    encoders.encoder_attention(
        kv_heads * draw.between(1, 2), kv_heads, draw.size(), window, spans, draw
    )


@holds
def routing(draw):
    groups, size = draw.pick(1, 1, 2, 3, 8), draw.size(least=2)
    size = min(size, 256 // groups)  # so that logits can be distinct in every type
    experts, top_groups = groups * size, draw.between(1, groups)
    rule = Routing(
        top_k=draw.between(1, min(9, size * top_groups)),
        sigmoid=draw.pick(False, True),
        bias=draw.pick(None, torch.randn(experts, generator=draw.generator) * 0.2),
        groups=groups,
        top_groups=top_groups,
        renormalize=draw.pick(False, True),
        scale=draw.pick(1.0, 2.5),
        factors=draw.pick(None, draw.random(experts)),
    )
    rule = draw.pick(rule, rule, Routing(groups, one_per_group=True))
    ranks = torch.rand(draw.rows(), experts, generator=draw.generator).argsort(1)
    logits = draw.spaced(((ranks - experts // 2) / 32).to(draw.dtype))

    def by_expert(ops):
        weights, chosen = ops.moe.route(logits, rule)
        chosen, order = chosen.sort(1)
        return weights.gather(1, order), chosen

    torch.testing.assert_close(by_expert(draw.backend), by_expert(draw.reference))
    logits[::2], logits[1::3, -1] = draw.pick(torch.nan, -torch.inf), torch.inf
    for chosen in by_expert(draw.backend)[1].tolist():
        assert len(set(chosen) & set(range(experts))) == rule.top_k


@holds
def sorting(draw):
    tokens, experts, top_k, size = draw.rows(300), draw.size(), draw.between(1, 5), draw.size(256)
    first = draw.between(0, experts - 1)
    held = draw.pick(None, range(first, draw.between(first + 1, experts)))
    chosen, replica_indices = (
        draw.integers(experts, tokens, top_k).int(),
        draw.integers(3, tokens).int(),
    )
    table, x = draw.integers(experts, 3, experts).int(), draw.spaced(draw.random(tokens, size))
    ops, reference = draw.backend.moe, draw.reference.moe
    assert_equal(
        slots := ops.place(chosen, replica_indices, table), table[replica_indices[:, None], chosen]
    )
    rows, order = ops.sort(x, slots, experts, held=held)
    expected_rows, expected_order = reference.sort(x, slots, experts, held=held)
    torch.testing.assert_close(order, expected_order)
    used = order.counts.sum()
    assert_equal(rows[:used], expected_rows[:used])
    assert_equal(ops.owners(slots, order)[0][:used], reference.owners(slots, order)[0][:used])
    weights = draw.random(tokens, top_k).to(draw.pick(draw.dtype, torch.float32))
    kept = (weights.float() * (order.places >= 0).view(tokens, top_k)).sum(1, keepdim=True)
    total = ops.combine(draw.spaced(rows), order, weights, has_gaps=True)
    draw.assert_close(total, (x * kept).to(draw.dtype), roundings=2)


@holds
def grouped_products(draw):
    names = "w8a8", "w8a16-groups", "w4a8", "w8a16", "w4a8-groups", "w4a8-offsets", "w4a16"
    kind, depth = _kind_and_depth(draw, [quant.KINDS[name] for name in names])
    counts = [draw.pick(0, 1, draw.size(8)) for _ in range(draw.between(0, 4))]
    counts.insert(draw.between(0, len(counts)), draw.rows(96, 128, 768, 1024))
    used, counts = sum(counts), torch.tensor(counts)
    columns = draw.size(64, 256, 384) if used < 64 else draw.size(16)
    rows = draw.spaced(draw.random(used + draw.pick(0, 2), depth, scale=0.5))
    floats = draw.random(len(counts), columns, depth, scale=depth**-0.5)
    integers = [replace(kind.weight(draw, columns, depth), bias=None) for _ in counts]

    def products(ops):
        both = ops.moe.pack(floats), ops.moe.pack_quantized(integers, draw.dtype)
        return tuple(ops.moe.multiply(rows, packed, counts)[:used] for packed in both)

    draw.compare(products, roundings=2)


@holds
def low_rank_products(draw):
    rows, terms = draw.size(48, 96, 800), draw.between(1, 3)
    slots = draw.pick([0] * rows, (draw.integers(5, rows) - 1).tolist())
    outputs, rank = draw.size(256, least=terms), draw.size(least=3)
    if rows < 20:
        rank = draw.size(256, least=3)
    lora.products(draw, slots, draw.size(), outputs, terms, rank)
    draw.pick(lora.grouped, lambda draw: lora.table_and_head(draw, slots[:50]))(draw)


@holds
def convolution(draw):
    sizes = draw.between(2, 5), draw.size(512)
    mamba.convolve(draw, *sizes, draw.pick(False, True), drafts=draw.pick(0, 2))


@holds
def recurrence(draw):
    key_heads = draw.between(1, 2)
    sizes = key_heads, draw.size(8), key_heads * draw.between(1, 2), draw.size()
    state_type = draw.pick(None, torch.float32)
    is_delta = draw.seed % 2 == 1
    mamba.recur(draw, is_delta, sizes, draw.pick(1, 1.5), state_type, drafts=draw.pick(0, 2))


@holds
def sampling(draw):
    ops, rows, size = draw.backend, draw.rows(), draw.size(256, 1024)
    logits = torch.randn(rows, size, generator=draw.generator) * draw.pick(0.1, 3)
    logits[:, 1:][draw.integers(4, rows, size - 1) == 0] = -torch.inf
    assert_equal(ops.argmax(draw.spaced(logits)), logits.argmax(1))
    k = draw.pick(None, draw.integers(size + 1, rows).int(), draw.integers(3, rows).int())
    p = draw.pick(None, draw.integers(9, rows) / 8)
    kept = ops.top_k_top_p(draw.spaced(logits.clone()), k, p)
    assert_equal(kept, draw.reference.top_k_top_p(logits, k, p))
    draws = 1 - torch.rand(rows, generator=draw.generator)
    tokens = ops.sample(draw.spaced(kept), draws)
    assert kept.gather(1, tokens[:, None]).isfinite().all()
    assert_equal(ops.sample(kept[-1:], draws[-1:]), tokens[-1:])
    certain = draw.integers(size, rows)
    assert_equal(ops.sample(logits.scatter(1, certain[:, None], 99), draws), certain)


def _laid_out(draw, values):
    """With its dimensions in any order in memory, and maybe with gaps."""
    order = torch.randperm(values.dim(), generator=draw.generator)
    stored = values.permute(*order).repeat_interleave(step := draw.pick(1, 1, 2, 3), -1)
    spread = stored.contiguous()[..., ::step].permute(*order.argsort())
    return draw.pick(values, spread)


def _replay(draw, function):
    recording = draw.backend.capture(function)
    assert not recording.python_calls
    return recording.replay()


@holds
def torch_calls_on_floats(draw):
    shape = *(draw.pick(1, 2, 3) for _ in range(draw.between(0, 2))), draw.rows(8), draw.size(256)
    x = _laid_out(draw, draw.random(*shape, scale=3))
    y = _laid_out(draw, draw.random(*(draw.pick(size, size, 1) for size in shape)).abs() + 0.5)
    unary = torch.neg, torch.relu, torch.sigmoid, torch.tanh, torch.cos, torch.sin
    unary += functional.silu, functional.gelu, lambda x: functional.gelu(x, approximate="tanh")
    dense, (weight, bias) = x.contiguous(), draw.random(2, shape[-1])
    table, ids = draw.random(3, shape[-1]), draw.integers(3, draw.rows())
    dtype = draw.pick(*DTYPES)

    def results():
        parts = [function(x) for function in unary]
        parts += x + y, x - y, x * y, x / y, x**2, x**3, y**0.3, y.rsqrt(), x * 0.5
        parts += dense.mean(-1), functional.layer_norm(dense, shape[-1:], weight, bias, 0.1)
        parts += functional.embedding(ids, table), x.to(dtype), x.clone().mul_(y)
        return torch.cat([part.flatten().to(draw.dtype) for part in parts])

    draw.assert_close(_replay(draw, results), results(), roundings=2)


@holds
def torch_calls_on_integers(draw):
    shape, dtype = (draw.rows(8), draw.size()), draw.pick(torch.int32, torch.int64)
    limits = torch.iinfo(dtype)
    x, y = torch.randint(limits.min, limits.max, (2, *shape), generator=draw.generator).to(dtype)
    x, y, bits = (_laid_out(draw, v) for v in (x, y, (draw.integers(70, *shape) - 2).to(dtype)))

    def results():
        parts = x + y, x + 1, x & y, x | y, x << bits, x >> bits, x.int(), x.long()
        return torch.stack([part.long() for part in parts])

    assert_equal(_replay(draw, results), results())
    assert_equal(_replay(draw, lambda: bits.to(draw.dtype)), bits.to(draw.dtype))


@holds
def each_task_runs_once(draw):
    """One long tape of jobs, between which threads come and go."""
    counters = torch.zeros(70, 4100)
    expected, jobs = counters.clone(), [draw.pick(1, 4, 5, 7, 16, 70) for _ in range(20)]

    def count():
        for rows in jobs:
            draw.backend.launch("use_threads", draw.pick(*THREADS))
            counters[:rows].add_(1)
        return counters

    for rows in jobs:
        expected[:rows] += 1
    assert_equal(_replay(draw, count), expected)


@holds
def a_refusal_ends_the_tape(draw):
    ops, rows = draw.backend, draw.size()
    table, marks = draw.random(rows, 4), torch.zeros(2)
    ids, wrong = draw.integers(rows, draw.size()), draw.pick(-1, rows, 2**31 - 1)
    ids[draw.between(0, len(ids) - 1)] = wrong
    x, chosen, counts = draw.random(len(ids), 4), ids.int()[:, None], torch.tensor([wrong])
    replica_indices, slots = torch.zeros_like(chosen[:, 0]), torch.zeros(1, rows, dtype=torch.int32)
    for refused in (
        lambda: ops.embedding(ids, table),
        lambda: ops.rope(ids, x, x, 4, table, True),
        lambda: ops.moe.sort(x, chosen, rows),
        lambda: ops.moe.place(chosen, replica_indices, slots),
        lambda: ops.moe.multiply(table[1:], table[None], counts),
    ):
        marks.zero_()
        with pytest.raises(IndexError, match="is outside"):
            _replay(draw, lambda f=refused: (marks[:1].add_(1), f(), marks[1:].add_(1))[0])
        assert marks.tolist() == [1, 0]
    with pytest.raises(RuntimeError, match="bad call: argmax"):
        ops.launch("argmax", marks, 1)


@holds
def lut4_search(draw):
    """The codes do not depend on the threads, and no weight makes the search leave its tables."""
    ops, rows, depth = draw.backend, draw.size(100), 32 * draw.pick(1, 2, 3, 9)
    quant.lut4_search(rows + 8, depth, draw)
    weight, importance = draw.random(rows + 1, depth), torch.ones(depth)
    weight[-1, :3] = draw.pick(torch.nan, torch.inf, -torch.inf)
    codes, scales = ops.quantize_lut4(weight, importance)
    ops.launch("use_threads", 1)
    alone = ops.quantize_lut4(weight[:-1], importance)
    assert_equal(alone[0], codes[:-1])
    assert_equal(alone[1], scales[:-1])


@holds
def collectives(draw):
    """One rank's round, in mailboxes that the others have filled. A slot is as small as can be."""
    ranks, rows, width = draw.pick(2, 3, 8), draw.pick(2, 6), draw.size(2048)
    rank, parts = draw.between(0, ranks - 1), draw.random(ranks, ranks * rows, width)
    total = sum(parts[1:].float(), parts[0].float()).to(draw.dtype)
    size = parts[0].nbytes
    for call, run, expected in (  # a call is numbered as in collectives.cpp
        (4 * size, lambda c, x: c.all_reduce(x), total),
        (4 * size // ranks + 1, lambda c, x: c.reduce_scatter(x), total.chunk(ranks)[rank]),
        (4 * size + 2, lambda c, x: c.all_gather(x, 1), torch.cat(list(parts), 1)),
    ):
        mailboxes = torch.zeros(ranks, HEADER_BYTES + 2 * size, dtype=torch.uint8)
        for peer in set(range(ranks)) - {rank}:
            mailboxes[peer, :24] = torch.tensor([1, 0, call]).view(torch.uint8)
            mailboxes[peer, HEADER_BYTES:][:size] = parts[peer].flatten().view(torch.uint8)
        group = SharedMemoryCollectives(draw.backend, mailboxes, rank, file=-1, timeout=1)
        assert_equal(run(group, parts[rank].clone()), expected)


@holds
def ids_in_a_shard(draw):
    ids, first, rows = draw.integers(60, draw.rows()), draw.between(0, 30), draw.between(1, 30)
    nearest, is_own = draw.backend.find_in_shard(ids, first, rows)
    expected = draw.reference.find_in_shard(ids, first, rows)
    assert_equal(nearest, expected[0])
    assert_equal(is_own, expected[1].long())
