"""A gRPC server that does only what no router can avoid, as a floor for `capacity`.

It reads a Generate call, tokenises its prompt, and sends a fixed message as often as a busy router
must. It is a fake: there is no scheduler behind it and no text in its replies.
"""

import argparse
import asyncio

import grpc
import uvloop

from octavo_core.pb.inference_pb2 import GenerateRequest, GenerateResponse
from octavo_core.text.tokenizer import Tokenizer
from tests.support.fake_engine import smollm_bundle

TOKENS_A_MESSAGE = 4  # 100 ms of steps of 25 ms
MESSAGE = GenerateResponse(text="four words of text", token_ids=[1, 2, 3, 4]).SerializeToString()


class BareServer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._sending = [asyncio.Event() for _ in range(TOKENS_A_MESSAGE)]  # by step, in rotation
        self._steps = 0

    async def generate(self, request: GenerateRequest, context: grpc.aio.ServicerContext) -> None:
        await asyncio.to_thread(self._tokenizer.encode, request.prompt)
        turn = self._sending[self._steps % TOKENS_A_MESSAGE]
        await context.write(MESSAGE)
        for _ in range(request.sampling.max_tokens // TOKENS_A_MESSAGE):
            await turn.wait()
            await context.write(MESSAGE)

    async def run(self, port: int, step_seconds: float) -> None:
        handler = grpc.unary_stream_rpc_method_handler(self.generate, GenerateRequest.FromString)
        service = grpc.method_handlers_generic_handler("octavo.v1.Inference", {"Generate": handler})
        server = grpc.aio.server(handlers=[service])
        server.add_insecure_port(f"127.0.0.1:{port}")
        await server.start()
        loop = asyncio.get_running_loop()
        started = loop.time()
        while True:
            self._steps += 1
            await asyncio.sleep(started + self._steps * step_seconds - loop.time())
            turn = self._sending[self._steps % TOKENS_A_MESSAGE]
            turn.set()
            turn.clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--step-seconds", type=float, required=True)
    arguments = parser.parse_args()
    uvloop.run(BareServer(Tokenizer(smollm_bundle())).run(arguments.port, arguments.step_seconds))


if __name__ == "__main__":
    main()
