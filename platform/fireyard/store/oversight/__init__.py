"""What operators ask in an incident: what keys did, the objectives, demand and the event feed."""
