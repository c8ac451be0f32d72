"""A build at a glance: what `show` and `compile` print."""

from typing import Any

from msgspec.structs import asdict

from workbench.app.cli.output import fields_text
from workbench.app.table import Column, Table, number
from workbench.app.text import plain, show_share
from workbench.core.result import CompileResult, Settings
from workbench.core.units import show_bytes, show_count, show_seconds

_PHASE_COLUMNS = (
    Column("name", "phase"),
    number("kernels", "kernels"),
    number("flops", "work", lambda flops: show_count(flops, "FLOP")),
    number("bytes", "traffic", show_bytes),
    number("seconds", "roofline time", show_seconds),
    Column("bound", "bound by"),
    number("scratch_bytes", "scratch", show_bytes),
    number("peak_bytes", "lower bound", show_bytes),
)


def summary(result: CompileResult, phases: list[str]) -> dict[str, Any]:
    capacity = result.target.memory.capacity
    return {
        "model": result.model,
        "target": result.target.name,
        "settings": result.settings,
        "params": result.params,
        "active_params": result.active_params,
        "bytes": {**result.bytes_by_kind(), "total": result.total_bytes},
        "padding_bytes": sum(region.padding_bytes for region in result.regions),
        "capacity_bytes": capacity,
        "fits": result.fits,
        "headroom_bytes": capacity - result.total_bytes,
        "phases": {name: phase_summary(result, name) for name in phases},
        "unpriced": result.unpriced,
        "notes": result.notes,
        "warnings": result.warnings,
    }


def phase_summary(result: CompileResult, name: str) -> dict[str, Any]:
    """`bound` is the limit that the kernels run into for most of the phase's time."""
    phase = next(each for each in result.phases if each.name == name)
    kernels, totals = result.phase_kernels(name), result.phase_totals(name)
    computing = sum(kernel.seconds for kernel in kernels if kernel.bound == "compute")
    return asdict(totals) | {
        "bound": "compute" if 2 * computing > totals.seconds else "memory",
        "kernels": len(kernels),
        "tokens": phase.tokens,
        "scratch_bytes": phase.scratch_bytes,
        "peak_bytes": phase.peak_bytes,
    }


def verdict(total_bytes: int, capacity_bytes: int) -> str:
    spare = capacity_bytes - total_bytes
    if spare < 0:
        return f"does not fit: {show_bytes(-spare)} over"
    return f"fits, with {show_bytes(spare)} to spare"


def sizes_text(settings: Settings) -> str:
    names = ("batch", "context", "prefill", "layers", "images", "image_size", "page_size")
    words = [f"{n.replace('_', ' ')} {size:,}" for n in names if (size := getattr(settings, n))]
    words += [f"{settings.part} only"] * (settings.part != "all")
    words += ["no fusion"] * (not settings.fuse) + ["no reuse"] * (not settings.reuse)
    return ", ".join(words)


def formats_text(settings: Settings) -> str:
    formats = {
        "weights": settings.weight_format,
        "kv": settings.kv_format,
        "activations": settings.activation_format,
    }
    return ", ".join([*(f"{k} {name}" for k, name in formats.items() if name), *settings.encode])


def summary_text(data: dict[str, Any]) -> str:
    total, capacity = data["bytes"]["total"], data["capacity_bytes"]
    facts = [
        ("sizes", sizes_text(data["settings"])),
        ("formats", formats_text(data["settings"])),
        ("parameters", f"{data['params']:,} ({data['active_params']:,} active per token)"),
        ("memory", f"{show_bytes(total)} of {show_bytes(capacity)} ({total / capacity:.1%})"),
        ("no FLOP rule", ", ".join(data["unpriced"])),
    ]
    phases = [{"name": name} | phase for name, phase in data["phases"].items()]
    paragraphs = [
        plain(f"{data['model']} on {data['target']} {verdict(total, capacity)}"),
        fields_text((label, value) for label, value in facts if value),
        _bytes_table(data).text(),
        Table(_PHASE_COLUMNS, phases).text() if phases else "",
        "\n".join(
            ["Sizes and counts are exact; times are modelled."]
            + [f"note: {plain(note)}" for note in data["notes"]]
        ),
    ]
    return "\n\n".join(filter(None, paragraphs))


def _bytes_table(data: dict[str, Any]) -> Table:
    by_kind = dict(data["bytes"])
    total = by_kind.pop("total")
    by_kind["alignment gaps"] = total - sum(by_kind.values())
    sizes = {kind: size for kind, size in by_kind.items() if size} | {"total": total}
    if data["padding_bytes"]:
        sizes["of which padding"] = data["padding_bytes"]
    columns = (
        Column("kind", "kind"),
        number("size", "size", show_bytes),
        number("size", "bytes"),
        number("share", "share", show_share, read=lambda row: row["size"] / max(total, 1)),
    )
    return Table(columns, [{"kind": kind, "size": size} for kind, size in sizes.items()])
