"""Ports that no other process is given."""

import contextlib
import socket


class Ports(contextlib.ExitStack):
    def take(self):
        """It refuses connections until a server that sets SO_REUSEADDR listens on it, and again once that has gone.

        Linux hands out no port that a socket is bound to, but lets a server share it with one that does not listen.
        """
        holder = self.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]
