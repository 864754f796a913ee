"""Stands between a worker and the coordinator, and holds back one kind of answer."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from meshkeeper_proto.v1 import meshkeeper_pb2_grpc as services


class Relay(services.CoordinatorServicer):
    def __init__(self, upstream, holding=None):
        self.holding = holding
        """A field of `CoordinatorMessage`, such as "grants", or None."""
        self.held = []
        self.requests = []
        """The kinds of all that the worker has sent."""
        self.withdrawn = threading.Event()
        """Set when the worker gives up on a request."""
        self._upstream = upstream
        self._answers = None
        self._server = grpc.server(
            ThreadPoolExecutor(4), options=[("grpc.http2.max_ping_strikes", 0)]
        )
        services.add_CoordinatorServicer_to_server(self, self._server)
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *exception):
        self._server.stop(0).wait()

    def deliver(self):
        self.holding = None
        self._answers.put(pb.CoordinatorBatch(messages=self.held))

    def Work(self, batches, context):
        answers = self._answers = queue.SimpleQueue()
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(self._upstream, options) as channel:
            call = services.CoordinatorStub(channel).Work(self._watch(batches))
            context.add_callback(call.cancel)
            threading.Thread(target=self._sift, args=(call, answers), daemon=True).start()
            yield from iter(answers.get, None)

    def _watch(self, batches):
        for batch in batches:
            if any(message.inquire.withdraw for message in batch.messages):
                self.withdrawn.set()
            for message in batch.messages:
                self.requests.append(message.WhichOneof("body"))
            yield batch

    def _sift(self, call, answers):
        try:
            for batch in call:
                for message in batch.messages:
                    if message.WhichOneof("body") == self.holding:
                        self.held.append(message)
                    else:
                        answers.put(pb.CoordinatorBatch(messages=[message]))
        except grpc.RpcError:
            pass
        answers.put(None)
