"""Metrics and traces of a running kernel. It serves nothing, and knows no front.

prometheus_client, psutil and OpenTelemetry are imported only when they are used.
"""

from supervisor.telemetry.meter import Meter
from supervisor.telemetry.otel_setup import tracing

__all__ = ["Meter", "tracing"]
