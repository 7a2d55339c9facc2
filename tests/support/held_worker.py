"""A fake worker that stands still at a chosen point, until SIGUSR2. So a test need not be quick."""

import argparse
import math
import signal
import sys
import threading
from contextlib import closing

from tests.support import fake_kv, fake_worker

ARRIVED = "KV has arrived"  # in its log

_parser = argparse.ArgumentParser(allow_abbrev=False)
_parser.add_argument("--hold-steps-at", type=int, default=math.inf, help="tokens computed")
_parser.add_argument("--hold-link", action="store_true", help="once an entry has arrived")
_released = threading.Event()


def main():
    args, sys.argv[1:] = _parser.parse_known_args()

    class HeldEngine(fake_worker.BreakableEngine):
        def launch(self, plan):
            if len(plan.rows) and self.computed_tokens >= args.hold_steps_at:
                _released.wait()
            return super().launch(plan)

    class HeldTransport(fake_kv.GrpcTransport):
        def pull(self, peer, keys, seconds):
            yield from self._part(peer, keys[:1], 0, seconds)
            print(ARRIVED, flush=True)
            while args.hold_link and not _released.wait(0.005):
                yield []
            if keys[1:]:
                yield from self._part(peer, keys[1:], 1, seconds)

        def _part(self, peer, keys, first, seconds):
            with closing(super().pull(peer, keys, seconds)) as batches:
                for batch in batches:
                    yield [(first + place, buffer) for place, buffer in batch]

    fake_worker.BreakableEngine, fake_kv.GrpcTransport = HeldEngine, HeldTransport
    signal.signal(signal.SIGUSR2, lambda *_: _released.set())
    fake_worker.main()


if __name__ == "__main__":
    main()
