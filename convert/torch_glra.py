from atomic.models.pytorch.glra import *  # noqa: F403
