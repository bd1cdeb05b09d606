from atomic.models.pytorch.atomic import *  # noqa: F403
