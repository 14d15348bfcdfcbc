"""The command line. It imports the rest only when a command runs, so `--help` is quick."""

import atexit
import gc
import json
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from sealfed import __version__
from sealfed.base.errors import ConfigError, SealfedError
from sealfed.base.files import explain_os_error
from sealfed.output import terminal

# A traceback with local variables could show a key or a site's data.
app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, as in train.lr=0.05."),
]
ConfigFile = Annotated[Path | None, typer.Argument(help="A TOML file of settings.")]
KitFolder = Annotated[Path, typer.Argument(metavar="KIT", help="A folder that provision made.")]
OtherConfig = Annotated[Path | None, typer.Option("--config", help="In place of the kit's config.")]
IdentityFolder = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The folder that sealfed identity made.")
]
PassphraseFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Its first line is the key's passphrase.")
]
Record = Annotated[
    bool, typer.Option("--record", help="Keep every message that the server sent or got.")
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace a run that the folder already holds.")
]
ClusterAddress = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler, whose workers do the work.")
]
Resume = Annotated[bool, typer.Option("--resume", help="Resume after the last complete round.")]
ModelFolder = Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder, or a model's.")]
Rows = Annotated[str, typer.Argument(metavar="INPUT", help="A file, as in data.path.")]
Site = Annotated[
    str | None, typer.Option(metavar="NAME", help="Use this site's model, not the global one.")
]
OtherModel = Annotated[
    str | None, typer.Option(metavar="NAME", help="In place of the run's model.name.")
]


def _show_version(asked: bool) -> None:
    if asked:
        terminal.echo(f"sealfed {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Federated learning in which the server adds up updates that it cannot read."""
    sys.excepthook = terminal.show_traceback
    # Imports make half a million lasting objects. Searching them all for garbage, now and then
    # and again at the exit, would take a quarter of a short command's time.
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    atexit.register(gc.freeze)


@app.command()
def run(
    config: ConfigFile = None,
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run's folder; by default, under runs/.")
    ] = None,
    record: Record = False,
    overwrite: Overwrite = False,
    resume: Resume = False,
    cluster: ClusterAddress = None,
) -> None:
    """Train with all the sites on this machine. With no CONFIG, run the demo."""
    from sealfed.config.settings import Config
    from sealfed.output import console

    folder = out or Path(
        "runs", f"{config.stem if config else 'demo'}-{datetime.now():%Y%m%d-%H%M%S}"
    )
    notes = terminal.show_log()
    with _plain_errors(f"To go on, add: --out {folder} --resume"):
        if resume and out is None:
            raise ConfigError("--resume needs the run's folder: add --out DIR.")
        if resume and config is None and (folder / "config.toml").exists():
            config = folder / "config.toml"
        settings = Config.load(config, overrides or ())
        with console.progress(settings.rounds, notes) as advance:
            with _importing():
                from sealfed.runtime.simulation import federation

            result = federation.run(
                settings,
                out=folder,
                record=record,
                overwrite=overwrite,
                resume=resume,
                on_round=advance,
                cluster=cluster,
            )
    terminal.console().print(*console.of_run(result.summary))
    terminal.echo(f"\nThe run is in {folder}, with report.html")


@app.command()
def plan(
    config: ConfigFile = None,
    overrides: Overrides = None,
    bandwidth: Annotated[float, typer.Option(metavar="MBIT/S", help="Of the server's link.")] = 100,
    latency: Annotated[float, typer.Option(metavar="MS", help="To the server and back.")] = 0,
    loss: Annotated[float, typer.Option(metavar="PERCENT", help="Of packets.")] = 0,
    tcp: Annotated[
        str | None, typer.Option(metavar="bbr|cubic", help="By default, this machine's.")
    ] = None,
    tolerance: Annotated[float, typer.Option(help="ckks-classic's error for a value.")] = 1e-4,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Without training, give a run's sites, bytes, time and error under each protection."""
    from sealfed.config.settings import Config
    from sealfed.output import console

    terminal.show_log()
    with _plain_errors():
        settings = Config.load(config, overrides or ())
        with _importing():
            from sealfed.tools.plan import forecast, plan_text

        found = forecast.plan(
            settings, bandwidth=bandwidth, latency=latency, loss=loss, tcp=tcp, tolerance=tolerance
        )
        if as_json:
            terminal.write_data(json.dumps(found, indent=2) + "\n")
            return
    terminal.console().print(console.listing(plan_text.overview(found)), "")
    terminal.console().print(console.grid(plan_text.protections(found)))
    terminal.echo("\n".join(["", *plan_text.notes(found)]))


@app.command()
def predict(
    folder: ModelFolder,
    rows: Rows,
    site: Site = None,
    model: OtherModel = None,
    overrides: Overrides = None,
) -> None:
    """Write CSV to standard output: for each row of INPUT, the model's prediction."""
    with _importing():
        from sealfed.output import spreadsheet
        from sealfed.tools import predict

    terminal.show_log()
    with _plain_errors():
        table, _ = predict.predict_as_spelt(
            folder, rows, site=site, model=model, overrides=overrides or ()
        )
        terminal.write_data(spreadsheet.to_csv(table))


@app.command()
def evaluate(
    folder: ModelFolder,
    rows: Rows,
    site: Site = None,
    model: OtherModel = None,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the scores as JSON.")] = False,
) -> None:
    """Score a finished model on labelled rows, such as those of a new hospital."""
    with _importing():
        from sealfed.output import console, evaluation_text
        from sealfed.tools import evaluate

    terminal.show_log()
    with _plain_errors():
        found = evaluate.evaluate(folder, rows, site=site, model=model, overrides=overrides or ())
        if as_json:
            terminal.write_data(json.dumps(found, indent=2) + "\n")
            return
    terminal.console().print(console.listing(evaluation_text.lines(found)))


@app.command()
def export(
    folder: ModelFolder,
    out: Annotated[
        Path, typer.Option(metavar="PATH", help="The .onnx file or the folder to write.")
    ],
    site: Site = None,
    model: OtherModel = None,
) -> None:
    """Write a model as ONNX, or a pretrained one as a merged folder, with a model card."""
    from sealfed.tools.export import runner

    terminal.show_log()
    with _plain_errors():
        card = runner.export(folder, out, site=site, model=model)
    terminal.echo(f"The model is {out}. {card} describes its inputs and limits.")


@app.command()
def sweep(
    config: Annotated[Path, typer.Argument(help="A TOML file, which may have a sweep table.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Runs that it holds are not repeated.")],
    vary: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B,C", help="Try each of these values.")
    ] = None,
    overrides: Overrides = None,
    seeds: Annotated[int | None, typer.Option(min=1, help="Repeat each setting.")] = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="Runs at a time.")] = None,
    cluster: ClusterAddress = None,
) -> None:
    """Run a grid of settings beside plaintext, and write results.csv and report.html."""
    from sealfed.output import console
    from sealfed.tools.sweep import comparison, runner

    terminal.show_log()
    with _plain_errors("To go on, repeat the command."):
        options: dict[str, Any] = {"overrides": overrides or (), "seeds": seeds, "jobs": jobs}
        rows = runner.sweep(config, out, vary=vary or (), cluster=cluster, **options)
    if table := comparison.Comparison.read(out).table(brief=True):
        terminal.console().print(console.grid(table))
    failed = [row for row in rows if row["status"] == "failed"]
    terminal.echo(
        f"\n{len(rows) - len(failed)} of {len(rows)} runs finished. See {out}/report.html"
    )
    if len(failed) == len(rows):
        raise typer.Exit(1)


@app.command()
def report(folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run or sweep.")]) -> None:
    """Write a finished run's or a sweep's report.html again."""
    from sealfed.output.reports import run_report
    from sealfed.tools.sweep import report as of_sweep
    from sealfed.tools.sweep.comparison import RECORD

    with _plain_errors():
        terminal.echo(str((of_sweep if (folder / RECORD).exists() else run_report).write(folder)))


@app.command()
def audit(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run made with --record.")],
    site: Annotated[str | None, typer.Option(metavar="NAME", help="By default, the first.")] = None,
    round: Annotated[int | None, typer.Option(help="By default 1, or 2 for a new adapter.")] = None,
) -> None:
    """Attack one recorded update as the server and any colluders could, and list what leaked."""
    from sealfed.output import console
    from sealfed.tools.audit import collusion_verdict, runner, verdict

    terminal.show_log()
    with _plain_errors():
        found = runner.audit(folder, site=site, round=round)
    terminal.console().print(console.grid(verdict.inventory(found)), "")
    tables = {f"The update of {found['site']} in round {found['round']}": verdict.scores(found)}
    if found["collusion"]:
        tables |= collusion_verdict.tables(found["collusion"], found["site"])
    for title, rows in tables.items():
        if rows:
            terminal.echo(f"{title}:\n")
            terminal.console().print(console.grid(rows), "")
    terminal.echo(
        "\n".join([found["verdict"], *found["notes"], f"audit.html and audit.json are in {folder}"])
    )


@app.command()
def identity(
    name: Annotated[str, typer.Argument(help="This site's name, or server.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the private key and the card.")],
    ask: Annotated[
        bool, typer.Option("--passphrase", help="Ask for a passphrase, and encrypt the key.")
    ] = False,
    passphrase_file: PassphraseFile = None,
) -> None:
    """Make a party's private key, and the public card to hand to the organiser."""
    from sealfed.runtime.deploy import fingerprints, identities

    with _plain_errors():
        passphrase = _passphrase(passphrase_file)
        if ask and passphrase is None:
            passphrase = typer.prompt("Passphrase", hide_input=True, confirmation_prompt=True)
        card = identities.identity(name, out, passphrase=passphrase)
    terminal.echo(f"Keep {card.with_suffix('.key')} on this machine. Send {card} to the organiser.")
    terminal.echo(f"The card's digest is {fingerprints.of_cards([identities.Card.read(card)])}")


@app.command()
def provision(
    config: Annotated[Path, typer.Argument(help="The study that the sites have agreed on.")],
    address: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where sites reach the server.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Kits that it holds are updated.")],
    cards: Annotated[
        str | None, typer.Option(metavar="FILE,FILE", help="Each site's card, and the server's.")
    ] = None,
    sites: Annotated[
        str | None, typer.Option(metavar="A,B,C", help="For a trial: make the identities here.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Make a kit with the roster and the study for each site, and one for the server."""
    from sealfed.config.settings import Config
    from sealfed.runtime.deploy import kits, provisioning

    with _plain_errors():
        names, files = (None if each is None else each.split(",") for each in (sites, cards))
        settings = Config.load(config, overrides or ())
        made = provisioning.provision(settings, names, address, out, cards=files)
    for name, place in made.items():
        terminal.echo(f"{name}: {place}")
    terminal.echo(f"\nFingerprint: {kits.fingerprint(made['server'])}")
    if cards:
        terminal.echo("The kits hold no secret. Every party should see this same fingerprint.")
    else:
        terminal.echo(
            "Each kit holds its party's private key, so whoever made them is trusted not to pose "
            "as a site.\nFor a real study, have each party run sealfed identity, and use --cards."
        )


@app.command()
def serve(
    kit: KitFolder,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The server's folder for this run.")],
    identity: IdentityFolder = None,
    passphrase_file: PassphraseFile = None,
    config: OtherConfig = None,
    overrides: Overrides = None,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="By default, the kit's address.")
    ] = None,
    record: Record = False,
    overwrite: Overwrite = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on even if the roster or the study has changed.")
    ] = False,
) -> None:
    """Run a federation's server. Repeated, the command resumes the run or finds it finished."""
    from sealfed.runtime.deploy import server

    terminal.show_log(timed=True)
    with _plain_errors("The sites will wait. To go on, repeat the command."):
        server.serve(
            kit,
            out,
            identity=identity,
            passphrase=_passphrase(passphrase_file),
            config=config,
            overrides=overrides or (),
            listen=listen,
            record=record,
            overwrite=overwrite,
            resume=resume,
        )
    terminal.echo(f"The run is finished, and the sites have its models. Its log is in {out}")


@app.command()
def join(
    kit: KitFolder,
    data: Annotated[str, typer.Option(metavar="PATH", help="This site's data, as in data.path.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For this site's models and checkpoints.")
    ] = None,
    identity: IdentityFolder = None,
    passphrase_file: PassphraseFile = None,
    policy: Annotated[
        Path | None, typer.Option(metavar="FILE", help="This site's limits on a study.")
    ] = None,
    allow_readable_updates: Annotated[
        bool, typer.Option("--allow-readable-updates", help="Let the server read the updates.")
    ] = False,
    allow_few_rows: Annotated[
        bool, typer.Option("--allow-few-rows", help="Train on fewer than ten rows.")
    ] = False,
    config: OtherConfig = None,
    overrides: Overrides = None,
    check: Annotated[
        bool, typer.Option("--check", help="Only print what this site would agree to, offline.")
    ] = False,
    overwrite: Overwrite = False,
    accept_members: Annotated[
        str,
        typer.Option(metavar="NAME,...", help="Sum with these, though an exact study had others."),
    ] = "",
) -> None:
    """Join a federation as one site. Repeated, the command resumes the run or finds it finished."""
    from sealfed.output import console
    from sealfed.runtime.deploy import repeats

    terminal.show_log(timed=True)
    with _plain_errors("To join again, repeat the command."):
        allowed: dict[str, Any] = {"allow_readable_updates": True} if allow_readable_updates else {}
        allowed |= {"min_rows": 1} if allow_few_rows else {}
        if policy and allowed:
            raise ConfigError(
                f"No option overrides a policy. Set {', '.join(allowed)} in {policy}."
            )
        options: dict[str, Any] = {
            "identity": identity,
            "passphrase": _passphrase(passphrase_file),
            "policy": policy or allowed,
            "config": config,
            "overrides": overrides or (),
        }
        if check:
            return _show_consent_page(kit, data, options)
        if out is None:
            raise ConfigError("Name a folder for this site's models, with --out DIR.")
        if not overwrite and repeats.site_has_finished(kit, out, config, overrides or ()):
            return terminal.echo(f"The run in {out} has finished. For a new one, change --out.")
        with _importing():
            from sealfed.runtime.deploy import client

        members = [name.strip() for name in accept_members.split(",")]
        result = client.join(kit, data, out, overwrite=overwrite, accept_members=members, **options)
    terminal.console().print(*console.of_run(result.summary))
    return terminal.echo(f"\nThe run is in {out}")


def _show_consent_page(kit: Path, data: str, options: dict[str, Any]) -> None:
    from sealfed.output import console
    from sealfed.runtime.deploy import client, consent, policy

    found, screen = client.check(kit, data, **options), terminal.console()
    screen.width = max(screen.width, consent.WIDTH)
    screen.print(console.listing(consent.page(found)))
    policy.refuse(found["objections"])
    terminal.echo(f"\n{consent.CLOSING}")


@app.command()
def status(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder, live or not.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print it as JSON.")] = False,
) -> None:
    """Show where a run stands. Exits with 1 if it has stopped before its end."""
    from sealfed.output import console, status

    with _plain_errors():
        found = status.status(folder)
        if as_json:
            terminal.write_data(json.dumps(found, indent=2) + "\n")
        else:
            terminal.console().print(console.listing(status.rows(found)))
    raise typer.Exit(int(found["state"] == "stopped"))


@app.command()
def key(file: Annotated[Path, typer.Argument(help="Where to write it.")]) -> None:
    """Make a secret key for the nodes of a Flower app that uses sealfed.flower."""
    from sealfed.base.files import write_atomically
    from sealfed.protection.ckks.key import SecretKey

    with _plain_errors():
        if file.exists():
            raise ConfigError(f"{file} exists, and may be a key in use. Choose another.")
        write_atomically(file, SecretKey.generate().to_bytes(), private=True)
    terminal.echo(f"Give {file} to every node, and never to the server.")


def _passphrase(file: Path | None) -> str | None:
    if file is None:
        return None
    return file.read_text(encoding="utf-8-sig", errors="replace").partition("\n")[0]


@contextmanager
def _importing() -> Iterator[None]:
    """Imports leave next to no garbage, so their objects go straight to the oldest generation."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()
        gc.enable()


@contextmanager
def _plain_errors(resume_hint: str = "") -> Iterator[None]:
    """Print expected errors without a traceback, and exit with a failing status."""
    # SIGTERM, as from a service manager, shuts down as cleanly as Ctrl-C.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        terminal.echo(f"Stopped. {resume_hint}", stderr=True)
        raise typer.Exit(130) from None
    except BrokenPipeError:  # The reader has all that it wants, as with `| head`.
        raise typer.Exit(1) from None
    except SealfedError as error:
        terminal.echo(f"Error: {error}", stderr=True)
        raise typer.Exit(1) from None
    except OSError as error:
        terminal.echo(f"Error: {explain_os_error(error)}", stderr=True)
        raise typer.Exit(1) from None
    finally:
        signal.signal(signal.SIGTERM, before)
