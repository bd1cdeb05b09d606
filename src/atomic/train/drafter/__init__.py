"""`atomic train --draft-for`: a drafter, from a model's own replies. See docs/speculation.md."""
