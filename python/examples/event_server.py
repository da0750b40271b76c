"""Sends every message back, from one loop over events: `event_server.py [URI]`."""

import contextlib
import sys

import fabricci
from fabricci.events import ConnectRequest, Disconnected, Recv


def main(uri: str = "tcp://127.0.0.1:5555") -> None:
    with fabricci.Endpoint(uri) as endpoint:
        print(endpoint.uri, flush=True)
        for event in endpoint.events():
            # A client may go at any moment, and its Disconnected event then follows.
            with contextlib.suppress(fabricci.Disconnected):
                match event:
                    case ConnectRequest(request):
                        request.accept()
                    case Recv(connection, message):
                        try:
                            connection.start_send(message)
                        except fabricci.Full:
                            print(f"dropped {connection.peer_uri}: it does not read", file=sys.stderr)
                            connection.close()
                    case Disconnected(connection, reason):
                        print(f"{connection.peer_uri} has gone: {reason}", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
