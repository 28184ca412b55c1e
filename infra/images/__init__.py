"""The host AMI and the container image: their recipes, and the builds on AWS."""
