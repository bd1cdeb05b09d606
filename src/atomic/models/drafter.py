"""The drafter that `atomic train --draft-for` makes. docs/speculation.md describes its file."""

from atomic._kernels import native
from atomic.plan import Linear, Plan, given, reveal, split
from atomic.store.gguf import GGUF

ARCHITECTURE = "atomic-drafter"
FORMAT_VERSION = 1


def kind_of(model: Plan) -> str:
    """Names what a model must share with the one that a drafter was made for."""
    sizes = f"{model.shape['layers']} layers of {model.shape['width']:,}"
    return f"{model.file.architecture}, {sizes}, {model.vocabulary:,} tokens"


def depths_of(model: Plan) -> list[int]:
    """Returns after how many of the model's layers the drafter reads the residual stream."""
    layers = model.shape["layers"]
    return [3 * layers // 4, layers]


def plan_for(file: GGUF, hidden_width: int) -> Plan:
    """A row is a token, with the drafter's last state or else the model's hidden states.

    Those that it does not have are given as their means. It reveals its state and its scores.
    """
    plan = Plan(file, pack=True)
    plan.padded_columns = True
    width = plan.count("embedding_length")
    plan.require(width % native.BLOCK == 0, "widths")
    x = plan.embed(width)
    state, hidden = split(given(plan, width + hidden_width), width, hidden_width)
    scale, bias = (plan.vector(f"standardize.{part}", hidden_width) for part in ("weight", "bias"))
    plan.add_projection(x, plan.map("standardized", hidden, scale=scale, bias=bias), "from_model")
    plan.add_projection(x, state, "from_self")
    for _, block in plan.layers():
        n, units = plan.rmsnorm(x, f"{block}.ffn_norm"), plan.count("feed_forward_length")
        gated = plan.swiglu(n, f"{block}.ffn_gate", f"{block}.ffn_up", units)
        plan.add_projection(x, gated, f"{block}.ffn_down")
    state = plan.computed(plan.rmsnorm(x, "output_norm"))
    scores = len(file.integers(plan.key("shortlist"))) + native.DRAFT_GAINS
    reveal(plan, state, *plan.project(Linear(state, "output", scores)))
    return plan
