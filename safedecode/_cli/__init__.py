"""The `safedecode` command. Only a command that runs a model imports torch, and only once its flags are checked."""

import functools
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

import safedecode
from safedecode._base import SafeDecodeError
from safedecode._base.text_files import describe
from . import audit, batch, compare, generate, serve
from .messages import INTERRUPTED, MISUSED, say

_PIPE_CLOSED = 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            say_once = functools.cache(say)
            warnings.showwarning = lambda message, *_, **__: say_once(f"warning: {message}")
            status = _application()(list(arguments) or ["--help"], prog_name="safedecode", standalone_mode=False)
        sys.stdout.flush()
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
    except BrokenPipeError:  # `| head` has seen enough; Python would complain again on leaving
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except typer.TyperException as error:
        say(f"error: {error.format_message()}")
    except SafeDecodeError as error:
        say(f"error: {error}")
    except OSError as error:
        say(f"error: {error.filename}: {describe(error)}" if error.filename else f"error: {describe(error)}")
    else:
        return int(status or 0)
    return MISUSED


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"safedecode {safedecode.__version__}")
        raise typer.Exit


_VERSION_FLAG = typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")


def _top_level_flags(version: Annotated[bool, _VERSION_FLAG] = False) -> None:
    """Declares the flags that come before a command."""


def _application() -> typer.Typer:
    application = typer.Typer(
        help="Repetition penalties that protect JSON, code, names and numbers.",
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # the rich help cuts long flags short at 80 columns
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    application.callback()(_top_level_flags)
    for_one_text = generate.generate, generate.explain, generate.classify
    for command in (*for_one_text, compare.compare, batch.batch, audit.audit, serve.serve):
        application.command()(command)
    return application
