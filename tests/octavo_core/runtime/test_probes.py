import socket
import struct
import threading

from octavo_core.runtime.probes import ProbeReply, serve_probes
from tests.support.services import PATIENCE, wait_for


def test_a_probe_that_hangs_up_leaves_no_traceback(capfd):
    hung_up, handlers = threading.Event(), []

    def late():
        handlers.append(threading.current_thread())
        hung_up.wait(PATIENCE)
        return ProbeReply(200, bytes(1 << 20))

    with serve_probes("127.0.0.1", 0, {"/health": late}) as port:
        with socket.create_connection(("127.0.0.1", port)) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            probe.sendall(b"GET /health HTTP/1.0\r\n\r\n")
            wait_for(lambda: handlers)
        hung_up.set()
        handlers[0].join(PATIENCE)
    assert capfd.readouterr().err == ""
