"""The only connection between the node's network and the host's loopback.

    relay.py DIR NODE_PID NODE_ADDRESS API_PORT [HOST_PORT...]

The host reaches the API server at API_PORT, and pods reach each HOST_PORT at NODE_ADDRESS. The
API's port is then written to DIR/etc/port. `cluster` runs this with its own Python, which has
`os.setns`.
"""

import os
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path

folder, node_pid, address, api_port, *host_ports = sys.argv[1:]
host_network = os.open("/proc/self/ns/net", os.O_RDONLY)
node_network = os.open(f"/proc/{node_pid}/ns/net", os.O_RDONLY)


def in_background(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def copy(source, sink):
    with suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


def forward(client, target):
    with suppress(OSError), client, socket.create_connection(target) as server:
        for end in client, server:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        in_background(copy, client, server)
        copy(server, client)


def serve(listener, target_network, target):
    os.setns(target_network)  # for this thread, and those that it starts
    while True:
        in_background(forward, listener.accept()[0], target)


api = socket.create_server(("127.0.0.1", int(api_port)))
in_background(serve, api, node_network, (address, 443))
os.setns(node_network)
for port in map(int, host_ports):
    in_background(serve, socket.create_server((address, port)), host_network, ("127.0.0.1", port))
Path(folder, "etc/port").write_text(f"{api.getsockname()[1]}\n")
threading.Event().wait()
