import grpc
import pytest

from octavo import AsyncClient, Unavailable


async def test_a_call_that_grpc_cancels_as_the_router_stops_may_be_retried():
    async def cancel(request, context):
        await context.abort(grpc.StatusCode.CANCELLED, "CANCELLED")

    server, methods = grpc.aio.server(), {"Generate": grpc.unary_stream_rpc_method_handler(cancel)}
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("octavo.v1.Inference", methods)]
    )
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    try:
        async with AsyncClient(address) as client:
            with pytest.raises(Unavailable, match="cut off by a shutdown"):
                await client.generate("Once")
    finally:
        await server.stop(None)
