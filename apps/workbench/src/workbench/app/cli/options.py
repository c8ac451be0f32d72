"""Arguments and options that several commands take, as annotations for their parameters.

`def command(build: Build, output: Output = OutputFormat.TEXT)` takes BUILD and `--format`.
"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from workbench.app.cli.output import OutputFormat
from workbench.core.formats import FORMATS
from workbench.core.targets import builtin_targets

DEFAULT_TARGET = "h200"


def _presets() -> list[str]:
    from workbench.compiler import presets

    return list(presets())


def _size(name: str, what: str) -> Any:
    return Option(name, metavar="N", help=what, rich_help_panel="Sizes")


def _format(name: str, what: str, metavar: str = "F") -> Any:
    return Option(
        name,
        metavar=metavar,
        help=what,
        autocompletion=lambda: list(FORMATS),
        rich_help_panel="Formats",
    )


Output = Annotated[
    OutputFormat, Option("--format", case_sensitive=False, help="How to print the data.")
]
Build = Annotated[Path, Argument(metavar="BUILD", help="A folder that 'workbench compile' made.")]
Phase = Annotated[
    str | None,
    Option(
        "--phase",
        metavar="P",
        help="Only this phase: prefill, decode or vision.",
        autocompletion=lambda: ["prefill", "decode", "vision"],
    ),
]
Unfold = Annotated[bool, Option("--all", "-a", help="List repeated layers one by one.")]
NameFilter = Annotated[
    str, Option("--filter", metavar="TEXT", help="Only names that hold this text; * is any text.")
]
_TARGET = Option(
    "--target",
    metavar="NAME|FILE",
    help="A built-in target ('workbench targets'), or a TOML file.",
    autocompletion=lambda: list(builtin_targets()),
)
Target = Annotated[str, _TARGET]
OptionalTarget = Annotated[str | None, _TARGET]

Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A preset ('workbench models'), a hub id, a folder, a config.json or a sequence file.",
        autocompletion=_presets,
    ),
]
Batch = Annotated[int, _size("--batch", "Sequences in a batch.")]
Context = Annotated[int | None, _size("--context", "Tokens that the KV cache holds per sequence.")]
Prefill = Annotated[int | None, _size("--prefill", "Tokens per prefill pass.")]
Layers = Annotated[int | None, _size("--layers", "Compile only this many layers.")]
Images = Annotated[int | None, _size("--images", "Images per sequence.")]
ImageSize = Annotated[int | None, _size("--image-size", "Pixels along an image's side.")]
PageSize = Annotated[int | None, _size("--page-size", "Tokens per page of a paged KV cache.")]
Part = Annotated[
    str,
    Option(
        "--part",
        metavar="all|decoder|vision",
        help="The part of the model to compile.",
        autocompletion=lambda: ["all", "decoder", "vision"],
    ),
]
WeightFormat = Annotated[str | None, _format("--weight-format", "Of every weight matrix.")]
KvFormat = Annotated[str | None, _format("--kv-format", "Of the KV cache.")]
ActivationFormat = Annotated[str | None, _format("--activation-format", "Of activations.")]
Encode = Annotated[
    list[str] | None, _format("--encode", "An exception, as in 'lm_head*=bf16'.", "GLOB=F")
]
Fuse = Annotated[bool, Option("--fuse/--no-fuse", help="Fuse ops into larger kernels.")]
Reuse = Annotated[bool, Option("--reuse/--no-reuse", help="Let buffers reuse dead ones' bytes.")]
OpsFiles = Annotated[
    list[Path] | None, Option("--ops", metavar="FILE", help="Your own manifest entries, as TOML.")
]


def register_ops(files: list[Path] | None) -> None:
    """Make the entries of `--ops` known to this process."""
    for path in files or ():
        from workbench.manifest import load_entries, register

        for entry in load_entries(path):
            register(entry)
