"""The routes of envd, E2B's in-sandbox daemon. The control plane serves them via the agent."""
