"""What a check finds. `--json` prints these, so fields may be added but not changed."""

from msgspec import Struct, field

FORMAT_VERSION = 1


class ParallelLayout(Struct):
    tensor_parallel_size: int
    pipeline_parallel_size: int
    data_parallel_size: int
    expert_parallel_size: int  # 1 without expert parallelism

    @property
    def devices(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size * self.data_parallel_size


class DeviceMemory(Struct):
    """The memory use of each device of one pipeline stage, in bytes."""

    total: int
    weights: int
    activations: int
    graphs: int
    other: int
    kv_cache: int = 0


class Capacity(Struct):
    """The capacity of one DP rank's KV cache."""

    blocks: int
    block_size: int
    tokens: int
    max_model_len: int
    full_length_requests: int
    state_blocks: int = 0  # of one request, for its Mamba states, which draft tokens multiply
    state_bytes: int = 0  # those blocks, on each device


class Graphs(Struct):
    mode: str
    decode_sizes: list[int]  # in tokens
    prefill_sizes: list[int]
    streams: int
    stream_budget: int


class Methods(Struct):
    """The MoE communication method in the largest step of each phase."""

    prefill: str
    decode: str
    mc2_up_to_tokens: int


class Port(Struct):
    number: int
    purpose: str
    flag: str


class Bound(Struct):
    """An upper bound on decode tokens a second, from the time that a step takes to read the
    weights."""

    bandwidth: float  # of one device, in bytes a second
    one_request: float
    requests: int  # of full length, on all DP ranks
    all_requests: float


class Suggestion(Struct):
    flags: list[str]
    layout: ParallelLayout
    kv_cache: Capacity | None
    bound: Bound | None


class Report(Struct):
    """The result of a check.

    A part is empty if it does not apply, or if the launch was refused before it was known.
    """

    format_version: int = FORMAT_VERSION
    simulated: bool = True
    chip: str = ""
    devices: int = 0
    model: str = ""
    fits: bool = False
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    layout: ParallelLayout | None = None
    memory: list[DeviceMemory] = field(default_factory=list)  # by pipeline stage
    kv_cache: Capacity | None = None
    graphs: Graphs | None = None
    moe: Methods | None = None
    ports: list[Port] = field(default_factory=list)
    bound: Bound | None = None
    suggestions: list[Suggestion] | None = None
