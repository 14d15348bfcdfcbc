"""The command line. It imports the rest only when a command runs, so `--help` is quick."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from sealfed.errors import SealfedError

# A traceback with local variables could show a key or a site's data.
app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Federated learning in which the server adds up updates that it cannot read."""


@app.command()
def run(
    config: Annotated[Path | None, typer.Argument(help="A TOML file of settings.")] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, as in train.lr=0.05."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run's folder; by default, under runs/.")
    ] = None,
    record: Annotated[
        bool, typer.Option("--record", help="Keep every message that the server sent or got.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a run that the folder already holds.")
    ] = False,
) -> None:
    """Train with all the sites on this machine. With no CONFIG, run the demo."""
    from rich.console import Console
    from rich.logging import RichHandler

    from sealfed import display
    from sealfed.config import Config

    # Names from users' files must stay text, so nothing is read as markup.
    console, notes = (Console(stderr=err, markup=False, emoji=False) for err in (False, True))
    handler = RichHandler(console=notes, show_time=False, show_path=False)
    logging.basicConfig(format="%(message)s", handlers=[handler])
    with _plain_errors():
        settings = Config.load(config, overrides or ())
        name = config.stem if config else "demo"
        folder = out or Path("runs", f"{name}-{datetime.now():%Y%m%d-%H%M%S}")
        with display.progress(settings.rounds, notes) as advance:
            from sealfed import simulate

            result = simulate.run(
                settings, out=folder, record=record, overwrite=overwrite, on_round=advance
            )
    console.print(display.closing_table(result.summary))
    typer.echo(f"\nThe run is in {folder}")


@app.command()
def predict(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder, or a model's.")],
    rows: Annotated[str, typer.Argument(metavar="INPUT", help="A file, as in data.path.")],
    site: Annotated[
        str | None, typer.Option(metavar="NAME", help="Use this site's model, not the global one.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="In place of the run's model.name.")
    ] = None,
) -> None:
    """Write CSV to standard output: for each row of INPUT, the model's prediction."""
    from sealfed import prediction

    with _plain_errors():
        typer.echo(
            prediction.to_csv(prediction.predict(folder, rows, site=site, model=model)), nl=False
        )


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (SealfedError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None
