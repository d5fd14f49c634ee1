"""The figures of a watch as Prometheus metrics. No label comes from a packet, so the series are a fixed set."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Metric, generate_latest, start_http_server
from prometheus_client.registry import Collector

from ibwire.analysis.watch.recorder import Recorder
from ibwire.analysis.watch.updates import Counts, Update
from ibwire.capture.errors import describe_error
from ibwire.capture.writer import atomic_output
from ibwire.cli.watch.inputs import Input
from ibwire.errors import CaptureError, Error
from ibwire.findings.catalogue import list_entries
from ibwire.style import to_valid_text

# The name and the help of each of `Counts`.
_TOTALS = {
    "packets": ("packets", "RDMA packets."),
    "bytes": ("payload_bytes", "Bytes of RDMA payload, with those that were resent."),
    "naks": ("naks", "NAKs, other than RNR NAKs."),
    "rnr_naks": ("rnr_naks", "RNR NAKs."),
    "cnps": ("cnps", "Congestion notification packets."),
    "marked": ("marked_packets", "Packets with a congestion mark."),
    "resent": ("resent_packets", "Packets that were sent again."),
}


class Metrics(Collector):
    """Holds the metrics as of the last update, and writes them to `path` if there is one. That is none of `inputs`."""

    def __init__(self, source: Input, recorder: Recorder | None, path: str | None, inputs: Sequence[str]) -> None:
        self._source, self._recorder, self._path, self._inputs = source, recorder, path, inputs
        # Every series starts at 0, or else Prometheus would see no increase at a finding's first time.
        self._findings = Counter(
            {(code, level): 0 for code, each in list_entries().items() for level in each.severities}
        )
        self._latest = list(self._measure(None))
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._is_failing = self.has_failed = False
        self._write()

    def collect(self) -> list[Metric]:
        return self._latest

    def add_update(self, update: Update) -> None:
        self._findings.update((each.code, each.severity) for each in update.findings)
        self._latest = list(self._measure(update))
        try:
            self._write()
            self._is_failing = False
        except CaptureError as error:
            if not self._is_failing:
                self._source.tell(str(error))
            self._is_failing = self.has_failed = True

    @contextmanager
    def serve(self, host: str, port: int) -> Iterator[None]:
        """Serve the metrics over HTTP during the block. Port 0 is any that is free."""
        shown = f"[{host}]" if ":" in host else host
        try:
            server, _ = start_http_server(port, host, self._registry)
        except (OSError, ValueError) as error:
            raise Error(f"cannot serve metrics on {shown}:{port}: {describe_error(error)}") from error
        with server:
            self._source.tell(f"metrics are at http://{shown}:{server.server_port}/metrics")
            try:
                yield
            finally:
                server.shutdown()

    def _write(self) -> None:
        if self._path:
            with atomic_output(self._path, inputs=self._inputs) as file:
                file.write(generate_latest(self._registry))

    def _measure(self, update: Update | None) -> Iterator[Metric]:
        labels = {"input": to_valid_text(self._source.name)}

        def make(kind: str, name: str, doc: str, value: float) -> Metric:
            metric = Metric(f"ibwire_{name}", doc, kind)
            metric.add_sample(metric.name + "_total" * (kind == "counter"), labels, value)
            return metric

        frames, dropped, active, lag_ns, totals = (
            (update.frames, update.dropped, update.active, update.lag_ns, update.totals)
            if update
            else (0, 0, 0, 0, Counts())
        )
        yield make("counter", "frames", "Frames that were read.", frames)
        yield from (make("counter", *_TOTALS[name], value) for name, value in totals._asdict().items())
        if dropped or self._source.counts_drops:
            yield make(
                "counter", "capture_dropped_packets", "Packets that the capture dropped, not the network.", dropped
            )
        if self._recorder:
            yield make("counter", "saved_files", "Files that the flight recorder wrote.", self._recorder.saved)
            yield make("counter", "failed_saves", "Files that it could not write.", self._recorder.failures)
        yield make("gauge", "active_connections", "Connections with a packet in the last interval.", active)
        yield make("gauge", "lag_seconds", "How far the analysis is behind the input.", lag_ns / 1e9)
        yield make("gauge", "last_update_timestamp_seconds", "When these figures were made.", time.time())
        findings = Metric("ibwire_findings", "Findings that were printed.", "counter")
        for (code, severity), count in self._findings.items():
            findings.add_sample("ibwire_findings_total", labels | {"code": code, "severity": severity}, count)
        yield findings
