"""The routes of envd, E2B's in-sandbox daemon. Control serves them through the guest agent."""
