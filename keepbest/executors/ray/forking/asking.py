"""What Ray starts in place of its own script for a worker. It lasts as long as the fork that it asks for."""

import os
import sys

from keepbest.system import forks


def socket_path() -> str:
    return os.path.join(os.environ["KEEPBEST_SCRATCH"], "forks")


def main() -> None:
    if fork := forks.ask(socket_path(), os.environ, (0, 1, 2), sys.argv[1:]):
        sys.exit(fork.wait())
    from keepbest.internals.ray import start_worker_anew

    start_worker_anew(sys.argv[1:])


if __name__ == "__main__":
    main()
