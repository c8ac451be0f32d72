"""Checks what a compile was asked for, and settles what was left open."""

from collections.abc import Iterable, Mapping
from typing import Any, cast, get_args

from msgspec.structs import replace

from workbench.compiler.graph import ModelFacts, Trace
from workbench.compiler.passes.forms import FormatChoice
from workbench.compiler.source.config import MAX_LAYERS
from workbench.compiler.source.quantization import Scheme
from workbench.core.dtypes import DTYPES
from workbench.core.errors import WorkbenchError, unknown
from workbench.core.formats import FORMATS, WHOLE, Format, parse_format
from workbench.core.result import Part, Settings
from workbench.core.target import Target

DEFAULT_CONTEXT, DEFAULT_PREFILL = 4096, 512
LIMITS = {
    "batch": 1 << 20,
    "context": 1 << 30,
    "prefill": 1 << 24,
    "layers": MAX_LAYERS,
    "images": 1 << 10,
    "image_size": 1 << 14,
    "page_size": 1 << 20,
}
_POSITION_SLACK = 4
"""Some position tables have a few rows more than the model has positions."""


class OverLimit(WorkbenchError):
    """A size is more than the model or the compiler allows, whatever the memory."""


def requested(encode: Iterable[str] | Mapping[str, str], part: str, **others: Any) -> Settings:
    """The settings as given, checked, with formats in their canonical spelling."""
    for name, limit in LIMITS.items():
        value = others[name]
        if value is None and name != "batch":
            continue
        if isinstance(value, bool) or not hasattr(value, "__index__") or not 1 <= value <= limit:
            flag = "--" + name.replace("_", "-")
            raise OverLimit(f"{flag} must be a whole number from 1 to {limit:,}, not {value!r}")
        others[name] = int(value)
    if part not in get_args(Part):
        raise unknown("part", part, get_args(Part))
    for name in ("weight_format", "kv_format", "activation_format"):
        others[name] = None if others[name] is None else parse_format(others[name]).name
    if isinstance(encode, Mapping):
        encode = [f"{glob}={name}" for glob, name in encode.items()]
    given = [encode] if isinstance(encode, str) else encode
    rules = tuple(f"{glob}={chosen.name}" for glob, chosen in map(_exception, given))
    return Settings(encode=rules, part=cast(Part, part), **others)


def _exception(rule: str) -> tuple[str, Format]:
    glob, equals, name = rule.partition("=")
    if not (glob and equals):
        raise WorkbenchError(f"--encode {rule!r} must be GLOB=FORMAT, as in 'lm_head*=bf16'")
    return glob, parse_format(name)


def choose_formats(asked: Settings, scheme: Scheme | None, target: Target) -> FormatChoice:
    """A flag comes first, then the checkpoint's own quantisation, then the target's default."""
    weight = parse_format(asked.weight_format or target.formats.weight)
    kv = asked.kv_format or (scheme and scheme.kv_format) or target.formats.kv
    checkpoint = None if asked.weight_format else scheme
    if checkpoint and checkpoint.unknown:
        raise WorkbenchError(
            f"the checkpoint's quantisation, {checkpoint.unknown}, is not one that Workbench "
            "knows; say how its weights are stored with --weight-format"
        )
    choice = FormatChoice(
        weight if weight.is_plain or not checkpoint else FORMATS["bf16"],
        parse_format(kv),
        parse_format(asked.activation_format or target.formats.activation),
        tuple(map(_exception, asked.encode)),
        checkpoint,
    )
    block, is_float = choice.kv.block or (1, 1), DTYPES[choice.kv.element].category == "float"
    if block[0] != 1 and not (is_float and block == (WHOLE, WHOLE)):
        raise WorkbenchError(
            f"--kv-format {choice.kv.name} shares a scale between tokens, which are written one "
            "at a time; use block=N or block=channel"
        )
    return choice


def choose_sizes(asked: Settings, facts: ModelFacts, formats: FormatChoice) -> Settings:
    """The settings that are used. Those that do not apply to the model are None."""
    context = prefill = images = None
    if "text" in facts.passes:
        usual = min(facts.trained_context or DEFAULT_CONTEXT, DEFAULT_CONTEXT)
        context = asked.context or max(usual, asked.prefill or 0)
        prefill = asked.prefill or min(context, DEFAULT_PREFILL)
        if prefill > context:
            raise WorkbenchError(
                f"--prefill {prefill} is more than --context {context}, so the cache could not "
                "hold one pass; lower the one or raise the other"
            )
        if not facts.generates:  # An encoder takes its whole text in one pass.
            context = prefill = asked.prefill or context
    if "vision" in facts.passes:
        images = asked.images or 1
    elif asked.images or asked.image_size:
        raise WorkbenchError("no vision part is compiled; leave out --images and --image-size")
    stored = formats.checkpoint.rules[0].format if formats.checkpoint else formats.weight
    return replace(
        asked,
        context=context,
        prefill=prefill,
        layers=facts.layers,
        images=images,
        image_size=(asked.image_size or facts.image_size) if images else None,
        weight_format=stored.name,
        kv_format=formats.kv.name,
        activation_format=formats.activation.name,
    )


def check_positions(trace: Trace, facts: ModelFacts, context: int) -> None:
    """Refuse a context that runs off the end of a table of positions."""
    trained = facts.trained_context
    if trained is None or context <= trained:
        return
    for step in trace.steps:
        is_lookup = step.op in (
            "aten.embedding.default",
            "aten.index.Tensor",
            "aten.gather.default",
        )
        by_token = any(operand.tensor == "input_ids" for operand in step.inputs.values())
        for operand in step.inputs.values() if is_lookup and not by_token else ():
            table = trace.tensors[operand.tensor]
            rows = next((size for size in table.shape if size > 1), 0)
            if table.role in ("weight", "constant") and 0 <= rows - trained <= _POSITION_SLACK:
                raise OverLimit(
                    f"a context of {context:,} is more than the {trained:,} positions in the "
                    f"model's table {operand.tensor}; use --context {trained} or less"
                )
