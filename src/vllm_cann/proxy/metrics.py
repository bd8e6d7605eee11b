"""The proxy's Prometheus metrics."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_BUCKETS = 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        counter = partial(Counter, namespace="cann_proxy", registry=registry)
        self.requests = counter("requests", "Completion requests, by how they ended.", ["status"])
        self.failures = counter("failures", "Calls to an instance that have failed.", ["role"])
        self.retries = counter("retries", "Calls that were made again.", ["role"])
        self.alone = counter("served_alone", "Prompts that were left to a decoder.", ["reason"])
        self.handed_back = counter("handed_back", "Preempted requests that came back.")
        histogram = partial(Histogram, namespace="cann_proxy", registry=registry, buckets=_BUCKETS)
        self.prefill = histogram("prefill_seconds", "Time until a prefiller answers.")
        self.first_chunk = histogram("first_chunk_seconds", "Time until a stream's first chunk.")
        text = "Bytes of the request bodies that are still being uploaded."
        self.upload_bytes = Gauge("upload_bytes", text, namespace="cann_proxy", registry=registry)
        labels = "role", "instance"
        gauge = partial(Gauge, namespace="cann_proxy", registry=registry, labelnames=labels)
        self.up = gauge("instance_up", "Whether an instance answers.")
        self.load = gauge("instance_load", "The cost by which the least loaded is chosen.")
        self.calls = gauge("instance_calls", "Calls that are open to an instance.")
