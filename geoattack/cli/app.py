"""The `geoattack` command. Each subcommand imports torch only once it runs, so that --help is quick."""

import typer

from geoattack.cli.table import table

app = typer.Typer(help="How robust is your model on a curved space?", no_args_is_help=True, add_completion=False)
app.command()(table)


@app.command()
def demo() -> None:
    """Train two small classifiers on real data, attack them, and print one table."""
    from geoattack.cli.demo import main

    main()
