"""Search spaces, and the samplers that choose an arm's parameters."""
