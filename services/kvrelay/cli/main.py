"""The commands. Each imports its service only when it runs, so a frontend never loads torch."""

import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from kvrelay.bench.settings import BenchSettings
from kvrelay.cli.child import CAUSE_FILE_VARIABLE
from kvrelay.cli.options import command
from kvrelay.cli.settings import LocalSettings
from kvrelay.cli.vllm import translate
from kvrelay.operator.settings import OperatorSettings
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.garbage import uncollected
from kvrelay.runtime.settings import FrontendSettings, WorkerSettings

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


class _LikeVllm(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own = {
            flag: not getattr(option, "is_flag", False)
            for option in self.get_params(ctx)
            for flag in option.opts
        }
        translated = translate(args, own)
        ctx.obj = {"idle_flags": translated.idle}
        return super().parse_args(ctx, translated.words)


def up(settings: LocalSettings, idle_flags: Sequence[str]) -> None:
    """Run a whole cluster on this machine: Redis, frontends and both pools.

    Dead children are restarted. SIGTERM lets open streams finish; Ctrl-C waits only briefly.
    """
    from kvrelay.cli.up import run_cluster

    run_cluster(settings, idle_flags)


def frontend(settings: FrontendSettings) -> None:
    """Run one frontend, which serves the API and finds workers through Redis."""
    with uncollected():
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


def operator(settings: OperatorSettings) -> None:
    """Size both pools on Kubernetes: as `kvrelay scale` asks or, with --autoscale, by their load.

    It takes its credentials from its pod, or from KUBECONFIG.
    """
    with uncollected():
        from kvrelay.operator.service import serve

    serve(settings)


_NOT_FOR_OPERATOR = ("model", "revision", "max_model_len", "heartbeat_timeout_s", "drain_timeout_s")

for _name, _help in (("up", None), ("serve", "The same as `up`, by vLLM's name for it.")):
    app.command(
        _name, cls=_LikeVllm, help=_help, epilog=_EPILOG, options_metavar="[MODEL] [OPTIONS]"
    )(command(LocalSettings, up))
app.command("frontend", epilog=_EPILOG)(command(FrontendSettings, frontend))
app.command("prefill", epilog=_EPILOG)(command(WorkerSettings, prefill))
app.command("decode", epilog=_EPILOG)(command(WorkerSettings, decode))
app.command("operator", epilog=_EPILOG)(command(OperatorSettings, operator, _NOT_FOR_OPERATOR))

_LOCAL_URL = "http://127.0.0.1:8000"
_Url = Annotated[str, typer.Option(envvar="KVRELAY_URL", help="Any frontend of the cluster.")]
_AdminKey = Annotated[
    str | None, typer.Option(envvar="KVRELAY_ADMIN_KEY", help="Needed if the cluster has keys.")
]


@app.command()
def status(
    url: _Url = _LOCAL_URL,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON; with --watch, one object per line.")
    ] = False,
    admin_key: _AdminKey = None,
) -> None:
    """Show both pools and their workers."""
    from kvrelay.cli import remote

    remote.show_status(remote.Frontend(url, admin_key), watch=watch, as_json=as_json)


@app.command()
def scale(
    url: _Url = _LOCAL_URL,
    prefill: Annotated[int | None, typer.Option(help="How many prefill workers to have.")] = None,
    decode: Annotated[int | None, typer.Option(help="How many decode workers to have.")] = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="Return only when the pools have these sizes.")
    ] = False,
    timeout_s: Annotated[float, typer.Option(min=0, help="How long --wait waits.")] = 600,
    admin_key: _AdminKey = None,
) -> None:
    """Resize the pools of a cluster that runs under `kvrelay up` or `kvrelay operator`.

    A worker that is taken away first finishes its requests, or hands them on.
    """
    from kvrelay.cli import remote

    given = {"prefill": prefill, "decode": decode}
    sizes = {role: size for role, size in given.items() if size is not None}
    if not sizes:
        raise StartupError("give --prefill, --decode or both; `kvrelay status` shows the sizes")
    remote.scale(remote.Frontend(url, admin_key), sizes, timeout_s if wait else None)


@app.command()
def drain(
    worker_id: Annotated[str, typer.Argument(help="As `kvrelay status` lists it.")],
    url: _Url = _LOCAL_URL,
    wait: Annotated[bool, typer.Option("--wait", help="Return only when it has left.")] = False,
    timeout_s: Annotated[float, typer.Option(min=0, help="How long --wait waits.")] = 600,
    admin_key: _AdminKey = None,
) -> None:
    """Have one worker finish its requests, or hand them on, and exit.

    `kvrelay up` and Kubernetes then start another. To have fewer, use `kvrelay scale`.
    """
    from kvrelay.cli import remote

    remote.drain(remote.Frontend(url, admin_key), worker_id.strip(), timeout_s if wait else None)


def bench(settings: BenchSettings) -> None:
    """Measure any OpenAI-compatible server, or compare several: latency, throughput and goodput.

    Ctrl-C keeps what was measured. The exit status is 1 if any request failed.
    """
    from kvrelay.cli.bench import run_bench

    raise typer.Exit(run_bench(settings, _LOCAL_URL))


app.command("bench", epilog="Each option is also an environment variable, such as `KVRELAY_URL`.")(
    command(BenchSettings, bench)
)


def main() -> None:
    try:
        app(prog_name="kvrelay")
    except StartupError as error:
        if cause_file := os.environ.get(CAUSE_FILE_VARIABLE):
            Path(cause_file).write_text(str(error))
        else:
            print(f"kvrelay: {error}", file=sys.stderr)
        sys.exit(1)
