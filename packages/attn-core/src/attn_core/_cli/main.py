"""Assembles the subcommands, and turns any failure into one message and an exit status."""

import pkgutil
import sys
import warnings
from collections.abc import Callable
from importlib import metadata
from typing import Annotated, Any

import typer

from attn_core._cli.bench import bench
from attn_core._cli.doctor import doctor
from attn_core._cli.explain import explain
from attn_core._cli.verify import verify
from attn_core._dispatch import declarations, discovery, errors
from attn_core.plugin.cli import say

_HELP = {"help_option_names": ["-h", "--help"]}
_PASS_THROUGH: dict[str, Any] = {
    "context_settings": {"allow_extra_args": True, "ignore_unknown_options": True},
    "add_help_option": False,
}


def _new_app(**options: Any) -> typer.Typer:
    return typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings=_HELP,
        **options,
    )


def _show_versions(is_asked: bool) -> None:
    if is_asked:
        say(f"attn-core {metadata.version('attn-core')}")
        for distribution in sorted({each.distribution for each in discovery.registry().installed}):
            say(distribution)
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_versions, is_eager=True, help="Show the versions and exit.")
    ] = False,
) -> None:
    """Sparse and masked attention for PyTorch."""


def _run_plugin_command(
    command: declarations.Command, name: str, arguments: list[str], epilog: str | None = None
) -> None:
    app = _new_app()
    app.command(epilog=epilog, context_settings=_HELP)(pkgutil.resolve_name(command.target))
    app(arguments, prog_name=name)


def demo(context: typer.Context) -> None:
    """Run a plugin's demo: attn demo [NAME] [OPTIONS]."""
    found = sorted(
        (each for plugin in discovery.registry().plugins for each in plugin.demos), key=lambda each: -each.priority
    )
    if not found:
        raise ValueError("no installed plugin has a demo; install one, or run `attn doctor` to see why it is missing")
    demos, arguments = {each.name: each for each in found}, list(context.args)
    name = arguments.pop(0) if arguments and not arguments[0].startswith("-") else found[0].name
    if name not in demos:
        raise ValueError(f"demo is {name!r}; it takes {errors.one_of(demos)}")
    listing = "; ".join(f"{each.name} ({each.help})" for each in found)
    _run_plugin_command(demos[name], f"attn demo {name}", arguments, f"Demos: {listing}.")


def _delegate(command: declarations.Command) -> Callable[[typer.Context], None]:
    def run(context: typer.Context) -> None:
        _run_plugin_command(command, f"attn {command.name}", context.args)

    return run


def _build_app() -> typer.Typer:
    app = _new_app(no_args_is_help=True, callback=_options)
    for command in (each for plugin in discovery.registry().plugins for each in plugin.commands):
        app.command(command.name, help=command.help, **_PASS_THROUGH)(_delegate(command))
    app.command(**_PASS_THROUGH)(demo)
    for function in (bench, doctor, verify, explain):
        app.command()(function)
    return app


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}", "yellow", stderr=True)
    try:
        _build_app()(prog_name="attn")
    except Exception as error:
        kind = "" if isinstance(error, (ValueError, OSError)) else f"{type(error).__name__}: "
        say(f"error: {kind}{error}", "red", stderr=True)
        sys.exit(1)
