"""The `geoattack` command. Each subcommand imports torch only once it runs, so that --help is quick."""

from pathlib import Path
from typing import Annotated

import typer

from geoattack.cli.attack import attack
from geoattack.cli.errors import plainly
from geoattack.cli.evaluate import evaluate
from geoattack.cli.options import with_groups
from geoattack.cli.retrieval import retrieval
from geoattack.cli.selfcheck import selfcheck
from geoattack.cli.table import table
from geoattack.cli.train import train


def demo(out: Annotated[Path, typer.Option(help="The folder for the report.")] = Path("geoattack-demo")) -> None:
    """Train and attack two small models, and write a report."""
    from geoattack.cli.demo import main

    main(out)


app = typer.Typer(
    help="How robust is your model on a curved space?",
    add_completion=False,
    rich_markup_mode=None,  # Rich's help would double the time to answer
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for command in (evaluate, attack, retrieval, train, table, demo, selfcheck):
    app.command()(plainly(with_groups(command)))


# Typer's own --help, when absent, is validated by pydantic, whose import would double the time of a subcommand's help.
@app.callback(invoke_without_command=True, add_help_option=False)
def _help(
    context: typer.Context, wanted: Annotated[bool, typer.Option("-h", "--help", help="Show this message.")] = False
) -> None:
    if wanted or context.invoked_subcommand is None:
        typer.echo(context.get_help())
        raise typer.Exit
