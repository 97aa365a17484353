"""The `hpc-retina` command."""

import os
import sys
from collections.abc import Sequence

from hpc_retina.cli.flags import parse
from hpc_retina.errors import UserError, describe
from hpc_retina.registry import COMMANDS


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        command, options = parse(sys.argv[1:] if arguments is None else arguments)
        COMMANDS[command].function(**options)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (UserError, OSError, KeyboardInterrupt) as error:
        print(f"hpc-retina: {describe(error)}", file=sys.stderr)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0
