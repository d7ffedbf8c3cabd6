"""The fixed parameters of version 2. `ScreeningSettings` has those that a policy can change."""

MEMORY = 0.8
"""The fraction of `input_novelty`, `opposition` and `collusion` that is kept from the client's previous round."""
NOVELTY_LIMIT = 500
"""The `input_novelty`, in thousandths, above which a client's first update shows a site with different inputs."""
WHITENESS_LIMIT = 900
"""The `whiteness`, in thousandths, from which an update is noise."""
TAIL_FRACTION = 0.05
"""The fraction of the validation rows, worst first, over which `validation_harm` is averaged."""
REWEIGHTING_PENALTY = 0.1
"""The increase in log validation loss that is accepted per nat of divergence from the prior weights."""
RIDGE = 0.3
"""The regularization of the regression that gives `opposition`, relative to a unit vector's squared norm."""
