from contextlib import ExitStack, closing

import pytest

from gpu_worker.kv_connector.grpc.transport import GrpcTransport
from tests.support.kv_peers import settings_of, shape_of


@pytest.fixture
def transport():
    """Makes transports, and closes them."""
    with ExitStack() as made:

        def make(shape=None, local_rank=0, **settings):
            new = GrpcTransport(settings_of(**settings), shape or shape_of(), local_rank)
            return made.enter_context(closing(new))

        yield make
