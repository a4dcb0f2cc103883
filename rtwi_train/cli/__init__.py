"""The `rtwi` command. Each subcommand is imported only when it runs, so `vote` never loads torch."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from rtwi_train.core.errors import exiting_on_error

COMMANDS = {
    "demo": "train and evaluate a tiny model on the built-in task",
    "sft": "cold-start a model on demonstrations",
    "train": "train with GRPO and RTWI rewards",
    "eval": "sample traces from a model or adapters, and vote",
    "vote": "vote on a trace file",
    "ask": "answer one question about an image",
    "predict": "answer a file of questions, to JSON Lines or CSV",
    "serve": "serve a model as an OpenAI-compatible chat endpoint",
    "merge": "fold a LoRA adapter into its base model",
    "report": "write report.html for an evaluation or a training run",
    "data": "show how a data source is read",
}


def main(argv: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="rtwi", description="Teach vision-language models to think with images.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(arguments[:1]).command
    with exiting_on_error(f"rtwi {command}"):
        _run(command, arguments[1:])


def _run(command: str, arguments: list[str]) -> None:
    try:
        import_module(f"rtwi_train.cli.{command}").run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except RuntimeError as error:
        if type(error).__name__ == "OutOfMemoryError":  # torch's, which must not be imported here
            options = "rollout_batch_size or max_tokens_per_pass" if command == "train" else "the batch size"
            error.add_note(f"Lower {options}, or the limits on pixels and tokens.")
        raise
