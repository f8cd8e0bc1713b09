"""The commands. Each imports its service only when it runs, so a frontend never loads torch."""

import os
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from kvrelay.cli.child import CAUSE_FILE_VARIABLE
from kvrelay.cli.options import command
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.settings import FrontendSettings, UpSettings, WorkerSettings

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)
_EPILOG = "Each option is also an environment variable: `--redis-url` is `KVRELAY_REDIS_URL`."


def _print_version(asked: bool) -> None:
    if asked:
        print(f"kvrelay {version('kvrelay')}")
        raise typer.Exit


@app.callback()
def kvrelay(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """An OpenAI-compatible LLM server with separate prefill and decode pools.

    Start with `kvrelay up`.
    """


def up(settings: UpSettings) -> None:
    """Run a whole cluster on this machine: Redis, frontends and both pools.

    Dead children are restarted. SIGTERM lets open streams finish; Ctrl-C waits only briefly.
    """
    from kvrelay.cli.up import run_cluster

    run_cluster(settings)


def frontend(settings: FrontendSettings) -> None:
    """Run one frontend, which serves the API and finds workers through Redis."""
    from kvrelay.frontend.service import serve

    serve(settings)


def prefill(settings: WorkerSettings) -> None:
    """Run one prefill worker, which computes prompts and sends their KV blocks."""
    from kvrelay.prefill.service import serve

    serve(settings)


def decode(settings: WorkerSettings) -> None:
    """Run one decode worker, which receives KV blocks and generates answers."""
    from kvrelay.decode.service import serve

    serve(settings)


app.command("up", epilog=_EPILOG)(command(UpSettings, up))
app.command("frontend", epilog=_EPILOG)(command(FrontendSettings, frontend))
app.command("prefill", epilog=_EPILOG)(command(WorkerSettings, prefill))
app.command("decode", epilog=_EPILOG)(command(WorkerSettings, decode))


def main() -> None:
    try:
        app(prog_name="kvrelay")
    except StartupError as error:
        if cause_file := os.environ.get(CAUSE_FILE_VARIABLE):
            Path(cause_file).write_text(str(error))
        else:
            print(f"kvrelay: {error}", file=sys.stderr)
        sys.exit(1)
