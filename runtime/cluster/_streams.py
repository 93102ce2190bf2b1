"""The cluster's two streams, and how many servers hold a copy of each."""

from typing import Any

from .._support._extras import needs_extra
from .._support._logging import logger

with needs_extra("cluster"):
    from nats.js import JetStreamContext
    from nats.js.errors import APIError, NotFoundError

MAIL, WAKE = "GREENROOM_MAIL", "GREENROOM_WAKE"
_STREAMS: dict[str, dict[str, Any]] = {
    MAIL: {"subjects": ["greenroom.mail.*.*"]},
    WAKE: {
        "subjects": ["greenroom.wake.*.*", "greenroom.release.*"],
        "retention": "workqueue",
        "max_msgs_per_subject": 1,
        "discard": "new",
        "discard_new_per_subject": True,
    },
}
_SAFE_REPLICAS = 3  # the fewest of which a majority outlives one server
# JetStream's codes.
_TOO_FEW_SERVERS = 10005, 10023, 10074  # no suitable peers, insufficient resources, not clustered
_NAME_IN_USE = 10058


async def declare_streams(jetstream: JetStreamContext, replicas: int | None) -> None:
    """Make the streams that are missing. Those that exist change only if `replicas` is given."""
    for name in _STREAMS:
        try:
            info = await jetstream.stream_info(name)
        except NotFoundError:
            await _add(jetstream, name, replicas)
            info = await jetstream.stream_info(name)
        is_clustered, has = bool(info.cluster and info.cluster.name), info.config.num_replicas or 1
        if replicas is None:
            if is_clustered and has < _SAFE_REPLICAS:
                advice = f"pass replicas={_SAFE_REPLICAS} once the NATS cluster has as many"
                logger.warning("%s is on %d servers, and needs each of them: %s", name, has, advice)
        elif replicas > 1 and not is_clustered:  # an old server would take the update, and copy nothing
            raise ConnectionError(f"replicas={replicas} needs a cluster of NATS servers")
        elif replicas != has:
            await jetstream.update_stream(info.config, num_replicas=replicas)


async def _add(jetstream: JetStreamContext, name: str, replicas: int | None) -> None:
    # An ordinary account can't count the servers, but each refuses more replicas than it can place.
    for count in [replicas] if replicas else range(_SAFE_REPLICAS, 0, -1):
        try:
            await jetstream.add_stream(name=name, num_replicas=count, **_STREAMS[name])
            return
        except APIError as error:
            if error.err_code == _NAME_IN_USE:  # another runtime was first
                return
            if replicas or count == 1 or error.err_code not in _TOO_FEW_SERVERS:
                raise
