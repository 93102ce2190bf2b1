"""The list of commands. Only the one that is asked for is imported, so help appears at once."""

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pkgutil import resolve_name

import click

_OBJECTS_A_PASS = 20_000

# Name, `module:function` and summary. The function is async, and may return an `Exit`.
COMMANDS = [
    ("run", "_run:run", "Run a team durably, or carry a conversation on."),
    ("answer", "_asks:answer", "Answer an ask that a conversation waits on."),
    ("tell", "_tell:tell", "Retry, cancel or signal hosted conversations."),
    ("list", "_list:list_conversations", "List the conversations in a store."),
    ("show", "_show:show", "Print a conversation or a saved state as a transcript."),
    ("diff", "_show:diff", "Compare two transcripts."),
    ("replay", "_replay:replay", "Check a team against a record, with no model, tool or person."),
    ("rerun", "_rerun:rerun", "Try today's prompts and models on records, with no effects."),
    ("check", "_check:check", "Say which conversations would not carry on after a deploy."),
    ("fork", "_manage:fork", "Start a new conversation from a turn of another."),
    ("export", "_transfer:export", "Write a conversation, or its state at a turn, to one file."),
    ("import", "_transfer:import_file", "Add an exported conversation to a store."),
    ("prune", "_manage:prune", "Delete the idle conversations or actors that have grown old."),
    ("delete", "_manage:delete", "Delete a conversation, or all that an owner has."),
    ("actors", "_actors:actors", "Find durable actors, and mend those that are stuck."),
    ("limits", "_list:list_limits", "Show who holds each limit, and who waits for it."),
    ("serve", "_serve:serve", "Serve teams over HTTP, with a page to watch them."),
    ("worker", "_worker:worker", "Run a share of the conversations of a cluster."),
    ("migrate", "_migrate:migrate", "Move a program from AutoGen to greenroom."),
]


def main(args: Sequence[str] | None = None) -> None:
    """Run the command that `args` names, by default the process's own, and exit with its code."""
    with _without_collector() if args is None else nullcontext():
        args = sys.argv[1:] if args is None else args
        group = _group_for(args)
    group(args, prog_name="greenroom")


@contextmanager
def _without_collector() -> Iterator[None]:
    """What is imported stays until the process ends, so no pass of the collector need look at it.

    The process is the command's own. A server holds about a thousand objects for each run, so by default
    the collector would start a pass with each new run, and go over everything several times a second.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(_OBJECTS_A_PASS)
        gc.enable()


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        """In the order of `COMMANDS`, where click would sort them."""
        return list(self.commands)


def _group_for(args: Sequence[str]) -> click.Group:
    group = _Group(
        help="Run, read and mend the conversations and actors in a store.",
        context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
    )
    click.version_option(package_name="greenroom", message="%(prog)s %(version)s", help="Print the version.")(
        group
    )
    asked = next((arg for arg in args if not arg.startswith("-")), None)
    for name, target, summary in COMMANDS:
        group.command(name, short_help=summary)(_load(target) if name == asked else lambda: None)
    return group


def _load(target: str) -> Callable[..., None]:
    from ._exits import as_command, report

    try:
        return as_command(resolve_name(f"{__package__}.{target}"))
    except ImportError as error:  # the command's extra is missing
        sys.exit(int(report(error)))
