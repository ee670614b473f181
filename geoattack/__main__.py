"""`python -m geoattack`, which is also how torchrun starts the command."""

from geoattack.cli.app import app

app(prog_name="geoattack")
