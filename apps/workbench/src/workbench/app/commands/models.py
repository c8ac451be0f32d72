from workbench.app.cli.options import Output
from workbench.app.cli.output import OutputFormat, print_table
from workbench.app.table import Column, Table

_COLUMNS = (
    Column("name", "name"),
    Column("model_type", "type", read=lambda preset: preset.config["model_type"]),
    Column("hub_id", "hub id"),
    Column("description", "description"),
)
_CAPTION = "Presets need no network. MODEL may also be a hub id, a folder or a config.json."


def command(output: Output = OutputFormat.TEXT) -> None:
    """List the built-in model presets."""
    from workbench.compiler import presets

    print_table(Table(_COLUMNS, list(presets().values()), _CAPTION), output)
