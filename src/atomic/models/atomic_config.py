from atomic.models.atomic import AtomicConfig as AtomicConfig
