"""Health and metrics."""

from atomic.serve.protocol import Call, Content, Protocol, Response

protocol = Protocol()


@protocol.route("GET", "/health", public=True)
async def health(call: Call) -> Response:
    return {"status": "ok"}


@protocol.route("GET", "/metrics")
async def metrics(call: Call) -> Response:
    return Content(*call.metrics.exposition())
