"""The `qwen-fast` command. Each subcommand's module has `add_arguments(parser)` and `run(options) -> int`."""

import argparse
import signal
import sys
from collections.abc import Sequence

from ..api_workflows.client import ClientError
from . import demo, doctor, install, warm_up
from .bench import command as bench
from .binaries import command as binaries
from .host import ToolError
from .serve import command as serve

COMMANDS = {
    "demo": demo,
    "bench": bench,
    "binaries": binaries,
    "doctor": doctor,
    "install": install,
    "warm-up": warm_up,
    "serve": serve,
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="qwen-fast", description="Faster Qwen-Image sampling in ComfyUI.")
    subcommands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(subcommands.add_parser(name, help=module.__doc__, description=module.__doc__))
    options = parser.parse_args(arguments)
    # Unwinding stops the server and deletes the seeded files, which may be tens of gigabytes of shared memory.
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        return int(COMMANDS[options.command].run(options))
    except (ToolError, ClientError, OSError) as error:
        print(f"qwen-fast: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        signal.signal(signal.SIGTERM, handler)


if __name__ == "__main__":
    sys.exit(main())
