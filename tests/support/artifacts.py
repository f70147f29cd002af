"""Quantizes a folder in this process, the way that the flows do."""

from blocks.hub import Hub
from domain.plan import Part
from domain.source import Access
from flows import build, inspection, sources

ADMIN = Access(admin=True)


def inspect(folder, role="model"):
    hub = Hub(cache=folder)
    source = hub.resolve(str(folder), None, ADMIN)
    return source, inspection.examine(source, sources.lay_out(hub, source, None, ADMIN), role)


def quantize(folder, out, profile="s0", upload=lambda _: None, report=lambda _: None):
    source, facts = inspect(folder)
    part = Part(source=source, facts=facts, profile=profile)
    return build.convert(Hub(cache=folder), part, ADMIN, out, upload, report)
