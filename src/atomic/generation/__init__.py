"""From a request to its events: sampling, grammars, speculation and the scheduler."""
